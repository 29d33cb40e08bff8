"""`make hunt`: see docs/testing.md."""

import argparse
import atexit
import contextlib
import os
import re
import statistics
from collections import Counter
from dataclasses import replace

from ddpwatch.model import JOB_ALARMS
from tests.hunt import advice, generate, model, render, runner
from tests.hunt.program import PAUSES, flat
from tests.support import nccl

ALARMS = tuple(map(str, JOB_ALARMS))
ENDINGS = ("hang_detected", "rank_crashed")


def _harm(program, result):
    if result.code != 0 or result.named(*ENDINGS):
        endings = [event["message"] for event in result.named(*ENDINGS)]
        kind = "false kill" if result.named("hang_detected") else f"exit code {result.code}"
        return f"{kind}: {endings or result.stderr[-600:]}"
    found = dict(re.findall(r"total (\d+) (\d+)", result.stdout))
    places = enumerate(program.places())
    wanted = {str(n): str(model.total(rank, program.worlds[w][rank])) for n, (w, rank) in places}
    if found != wanted:
        return f"changed: the totals are {found}, not {wanted}"
    watched = result.named("job_finished")[0]["watched_ranks"]
    return None if watched == len(wanted) else f"unwatched: {watched} ranks reported"


def _wrong_name(program, result):
    for event in result.named(*ENDINGS):
        culprits, suspects = event["culprits"], event["suspects"]
        if set(culprits) - {program.culprit} or (suspects and program.culprit not in suspects):
            names = f"culprits {culprits} and suspects {suspects}, not rank {program.culprit}"
            return f"wrong name: {names}; {event['message']}"
    return None


def _wrong_advice(program, result):
    for event in result.named(*ENDINGS, "stall_detected"):
        if claim := advice.contradicted(program, event["advice"]):
            return f"wrong advice: it says that {claim}; {event['advice']}"
    return None


def _kept_alive(result):
    """An actor of the script's has a line of the script, so one without is a library's."""
    for event in result.named("stall_detected")[-1:] if result.code is None else ():
        if (event["unless"] or "").endswith("that may yet act"):
            return f"kept alive: {event['message']}"
    return None


def failure(program, result):
    """What ddpwatch did wrong, if anything. The words before the colon are its kind."""
    for event in result.named("watchdog_error", "probe_error", *ALARMS):
        return f"own error: {event['message']}"
    if program.fault:
        return _wrong_name(program, result) or _wrong_advice(program, result) or _kept_alive(result)
    return _harm(program, result)


def _smaller(program):
    """Each lacks a world, an episode or its brief pauses, and is as healthy or as faulty."""
    ops = [op for world in program.worlds for script in world for op in flat(script)]
    candidates = [
        replace(program, worlds=program.worlds[:n] + program.worlds[n + 1 :])
        for n in range(bool(program.fault), len(program.worlds) * (len(program.worlds) > 1))
    ]
    for number in sorted({op.episode for op in ops} - {0}):
        candidates.append(program.without(lambda op, number=number: op.episode == number))
    candidates.append(program.without(lambda op: op.kind in PAUSES and op.seconds < 1))
    for each in candidates:
        if each != program and all(map(model.can_finish, each.worlds)) != bool(program.fault):
            yield each


def shrink(program, found, jobs, without):
    """The smallest program that it reaches which still fails in that way."""
    while True:
        with contextlib.closing(runner.run_all(_smaller(program), jobs, without)) as results:
            kinds = ((each, failure(each, result) or "") for each, result in results)
            same = (each for each, kind in kinds if kind.split(":")[0] == found.split(":")[0])
            smaller = next(same, None)
        if smaller is None:
            return program
        program = smaller


def _summary(results):
    healthy = [(p, r) for p, r in results if not p.fault]
    faulty = [(p, r) for p, r in results if p.fault]
    seen = sum(e["longest_stall_s"] >= 2 for _, r in healthy for e in r.named("job_finished"))
    on_nccl = sum(program.on_nccl for program, _ in results)
    yield f"{len(results)} programs, {on_nccl} of them on the NCCL stand-in"
    yield f"healthy: {len(healthy)}, with a stall of 2 s or more seen in {seen}"
    if faulty:
        endings = Counter(
            {124: "ended", 1: "crashed", None: "not ended"}.get(r.code, "finished")
            for _, r in faulty
        )
        named = sum(any(e["culprits"] for e in r.named(*ENDINGS)) for _, r in faulty)
        yield f"faulty: {len(faulty)}, {dict(endings)}; the culprit alone was named in {named}"
        for program, result in faulty:
            if result.code is None:
                said = [event["message"] for event in result.named("stall_detected")][-1:]
                yield f"  not ended: faulty seed {program.seed}, {program.fault}: {said}"
    times = sorted(r.ended_after_s for p, r in faulty if r.ended_after_s and p.fault != "block")
    if times:
        median_s, most_s = statistics.median(times), times[len(times) * 9 // 10]
        yield (
            f"from the last progress to the end of a deadlock: median {median_s:.1f} s, 90% within"
            f" {most_s:.1f} s, at most {times[-1]:.1f} s"
        )


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.hunt", description=__doc__)
    parser.add_argument("--healthy", type=int, default=1000, help="how many programs can finish")
    parser.add_argument("--faulty", type=int, default=300, help="how many have a planted fault")
    parser.add_argument("--seed", type=int, default=0, help="the first of each kind")
    parser.add_argument("--jobs", type=int, default=10, help="programs at a time")
    parser.add_argument("--without", type=int, help="switch this principle off, and stop at a kill")
    parser.add_argument("--shrink", type=int, default=3, help="how many failures to shrink")
    options = parser.parse_args()
    runner.warm_up()
    programs = [
        make(options.seed + n, nccl.AVAILABLE)
        for make, count in ((generate.faulty, options.faulty), (generate.healthy, options.healthy))
        for n in range(count)
    ]
    results, failures = [], []
    with contextlib.closing(runner.run_all(programs, options.jobs, options.without)) as finished:
        for program, result in finished:
            results.append((program, result))
            if found := failure(program, result):
                failures.append((program, found))
                kind = (
                    f"faulty seed {program.seed}, {program.fault}"
                    if program.fault
                    else f"healthy seed {program.seed}"
                )
                print(f"{kind}{', on NCCL' * program.on_nccl}: {found}", flush=True)
                if options.without and found.startswith("false kill"):
                    break
    print(*_summary(results), f"failures: {len(failures)}", sep="\n", flush=True)
    for program, found in failures[: options.shrink]:
        text = render.source(shrink(program, found, options.jobs, options.without))[0]
        print(f"\n# seed {program.seed}, shrunk\n{text}", flush=True)
    return bool(failures)


if __name__ == "__main__":
    code = main()
    atexit._run_exitfuncs()
    os._exit(code)  # Triton, which dynamo imports, complains at length of a normal exit
