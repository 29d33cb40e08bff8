"""A slice of the generated loops, and proof that the generator notices a missing safeguard."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.loops import runner
from tests.loops.generate import generate

SEEDS = range(24)


def test_generated_loops_end_as_they_would_have_without_their_faults():
    with ThreadPoolExecutor(3) as pool:
        outcomes = dict(zip(SEEDS, pool.map(runner.run, map(generate, SEEDS)), strict=True))
    assert {seed: o for seed, o in outcomes.items() if o.problem or o.refusal} == {}
    assert sum(bool(outcome.loads) for outcome in outcomes.values()) > len(SEEDS) / 3


@pytest.mark.parametrize(
    ("safeguard", "traits"),
    [
        ("generators", {"single"}),
        ("gradients", {"single", "second", "steps"}),
        ("loaders", {"single", "generator"}),
        ("frozen", {"single", "module_average"}),
        ("identity", {"single", "folds"}),
        ("slots", {"single"}),
    ],
)
def test_a_loop_goes_wrong_without_each_safeguard(safeguard, traits):
    loops = (loop for loop in map(generate, range(3000)) if traits <= set(loop.traits))
    if safeguard == "slots":
        loops = (loop for loop in loops if loop.faults[0][2] == "snapshot")
    problems = (
        runner.run(loop, safeguard).problem for loop, _ in zip(loops, range(30), strict=False)
    )
    assert any(problem and problem.startswith("wrong result") for problem in problems)
