"""Generated jobs, run on a simulator until nothing moves, and then diagnosed."""

from hypothesis import given, settings
from hypothesis import strategies as st

from ddpwatch.model import Call, Tier
from tests.support.samples import COLLECTIVE, group, line, op, rank, verdict_of, working

NAMES = ("all_reduce", "broadcast", "barrier", "all_gather")


@st.composite
def jobs(draw):
    """Each rank's share of one global order of operations, so that the job can finish."""
    size = draw(st.integers(2, 6))
    everyone = st.integers(0, size - 1)
    subsets = st.lists(everyone, min_size=2, unique=True).map(sorted)
    groups = [list(range(size)), *draw(st.lists(subsets, max_size=3))]
    programs = [[] for _ in range(size)]
    for _ in range(draw(st.integers(1, 10))):
        if draw(st.integers(0, 3)) == 0:
            sender, receiver = draw(st.lists(everyone, min_size=2, max_size=2, unique=True))
            programs[sender].append(("send", receiver))
            programs[receiver].append(("recv", sender))
            continue
        index, name = draw(st.integers(0, len(groups) - 1)), draw(st.sampled_from(NAMES))
        for member in groups[index]:
            program = programs[member]
            # An async call may come early, though not before an earlier one on its group.
            earliest = max(
                (i + 1 for i, s in enumerate(program) if s[:2] == ("issue", index)), default=0
            )
            program.insert(draw(st.integers(earliest, len(program))), ("issue", index, name))
            program.append(("wait", index, sum(s[:2] == ("issue", index) for s in program)))
    for member in draw(st.lists(everyone, max_size=2)):
        pause = (draw(st.sampled_from(["compute", "sleep"])),)
        programs[member].insert(draw(st.integers(0, len(programs[member]))), pause)
    return groups, programs


@st.composite
def faulty_jobs(draw):
    groups, programs = draw(jobs())
    program = programs[draw(st.integers(0, len(programs) - 1))]
    extra = draw(st.sampled_from([("issue", 0, "scatter"), ("sleep",), ("swap",)]))
    at = draw(st.integers(0, len(program)))
    if extra == ("swap",):
        program[:] = program[at:] + program[:at]
    else:
        program.insert(at, extra)
    return groups, programs


def simulate(groups, programs, number=None):
    """The ranks' samples once all are blocked, paused or done. `number` renames them."""
    number = number or range(len(programs))
    at = [0] * len(programs)
    issued = [[[] for _ in groups] for _ in programs]

    def current(r):
        return programs[r][at[r]] if at[r] < len(programs[r]) else ("done",)

    def finished(index, seq):
        calls = {tuple(issued[m][index][:seq]) for m in groups[index]}
        return len(calls) == 1 and len(calls.pop()) == seq

    before = None
    while at != before:
        before = list(at)
        for r in range(len(programs)):
            kind, *rest = current(r)
            if kind == "issue":
                issued[r][rest[0]].append(rest[1])
            elif kind == "send" and current(rest[0]) == ("recv", r):
                at[rest[0]] += 1
            elif kind != "wait" or not finished(*rest):
                continue
            at[r] += 1

    samples = []
    for r in range(len(programs)):
        kind, *rest = current(r)
        own = [
            group(
                sorted(number[m] for m in members),
                *(op(s, name, finished(i, s)) for s, name in enumerate(issued[r][i], 1)),
                name=str(i),
            )
            for i, members in enumerate(groups)
            if r in members
        ]
        blocked = kind in ("wait", "send", "recv")
        sample = rank(number[r], *[COLLECTIVE] * blocked, line(at[r] + 1), groups=own)
        if kind in ("send", "recv"):
            peer = number[rest[0]]
            sample = rank(
                number[r],
                COLLECTIVE,
                line(at[r] + 1),
                groups=own,
                call=Call(kind, "0", ((peer, peer + 1, 1),)),
            )
        samples.append(working(sample) if kind == "compute" else sample)
    return sorted(samples, key=lambda s: s.rank), [current(r)[0] for r in range(len(programs))]


@settings(max_examples=400)
@given(jobs())
def test_a_job_that_can_finish_is_no_deadlock_and_no_waiter_is_blamed(job):
    samples, doing = simulate(*job)
    verdict = verdict_of(*samples)
    assert verdict.tier in (Tier.WORKING, Tier.SILENT)
    assert all(doing[culprit] in ("compute", "sleep", "done") for culprit in verdict.culprits)
    if verdict.waiting and "sleep" not in doing:
        assert verdict.tier is Tier.WORKING


@settings(max_examples=300)
@given(faulty_jobs(), st.randoms(use_true_random=False))
def test_renumbering_the_ranks_renumbers_the_verdict(job, random):
    number = random.sample(range(len(job[1])), len(job[1]))
    plain, renamed = verdict_of(*simulate(*job)[0]), verdict_of(*simulate(*job, number)[0])
    assert (renamed.tier, renamed.cause) == (plain.tier, plain.cause)
    for field in ("culprits", "suspects", "waiting"):
        assert list(getattr(renamed, field)) == sorted(number[r] for r in getattr(plain, field))


@settings(max_examples=300)
@given(faulty_jobs())
def test_a_job_whose_ranks_are_all_blocked_on_each_other_is_a_deadlock(job):
    groups, programs = job
    # Rotating a program can put a wait before its own call, which no script can do.
    for program in programs:
        for i, step in enumerate(program):
            if (
                step[0] == "wait"
                and sum(s[:2] == ("issue", step[1]) for s in program[:i]) < step[2]
            ):
                return
    samples, doing = simulate(groups, programs)
    if set(doing) <= {"wait", "send", "recv"}:
        assert verdict_of(*samples).tier is Tier.DEADLOCK
