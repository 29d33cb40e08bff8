"""Runs generated training loops with faults. Each must end as it does undisturbed."""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.loops import runner
from tests.loops.generate import generate

parser = argparse.ArgumentParser(prog="python -m tests.loops", description=__doc__)
parser.add_argument("--first", type=int, default=0, help="the first seed")
parser.add_argument("--count", type=int, default=300)
parser.add_argument("--jobs", type=int, default=4)
parser.add_argument("--without", help="a safeguard to turn off; see planted.py")
arguments = parser.parse_args()

loops = [generate(arguments.first + number) for number in range(arguments.count)]
outcomes = []
with ThreadPoolExecutor(arguments.jobs) as pool:
    results = pool.map(lambda loop: runner.run(loop, arguments.without, keep=True), loops)
    for loop, outcome in zip(loops, results, strict=True):
        outcomes.append(outcome)
        if news := outcome.problem or outcome.refusal:
            print(f"seed {loop.seed} {loop.traits} {loop.faults}: {news}", flush=True)
wrong = sum(bool(outcome.problem) for outcome in outcomes)
print(
    f"{len(loops)} loops: {wrong} wrong, {sum(bool(o.refusal) for o in outcomes)} refused;"
    f" {sum(o.faults for o in outcomes)} faults fired, and"
    f" {sum(bool(o.loads) for o in outcomes)} loops went on from a snapshot"
)
sys.exit(bool(wrong))
