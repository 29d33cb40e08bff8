"""Where stacks part, and the advice that follows, from constructed stacks in real source."""

import textwrap
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddpwatch.diagnose.diagnosis import diagnose
from ddpwatch.diagnose.evidence import blocks, stack_split
from ddpwatch.diagnose.hangs import mismatch_advice
from ddpwatch.model import Block, Cause, Frame, Snapshot, Tier, Verdict
from ddpwatch.watchdog.causes import with_causes
from tests.support.samples import COLLECTIVE, ENGINE, TORCH, group, op, rank

PACKAGES = TORCH.removesuffix("/torch")
BARRIER = (replace(COLLECTIVE, function="barrier"),)
BACKWARD = (ENGINE, Frame(f"{TORCH}/_tensor.py", 1, "backward"))
MODULE = Frame(f"{TORCH}/nn/modules/module.py", 1, "_wrapped_call_impl")
DDP_FORWARD = (Frame(f"{TORCH}/nn/parallel/distributed.py", 1, "forward"), MODULE)
FSDP_FORWARD = (COLLECTIVE, Frame(f"{TORCH}/distributed/fsdp/_state.py", 1, "_pre_forward"), MODULE)


def mismatched(*stacks, **more):
    members = range(len(stacks))
    names = ["barrier", *["all_reduce"] * (len(stacks) - 1)]
    return [rank(n, *stacks[n], groups=[group(members, op(5, names[n]))], **more) for n in members]


def verdict_in(tmp_path, source, first, second, **changes_of_first):
    """Rank 0 is at the line marked A, in the frames `first`; rank 1 at B, if there is one."""
    lines = textwrap.dedent(source).splitlines()
    (tmp_path / "train.py").write_text("\n".join(lines))
    marked = {
        line[-1]: Frame(str(tmp_path / "train.py"), number, "<module>", line.strip())
        for number, line in enumerate(lines, 1)
        if line[-3:-1] == "# "
    }
    ranks = mismatched((*first, marked["A"]), (*second, marked.get("B", marked["A"])))
    if "B" not in marked:
        ranks[1] = replace(ranks[1], threads=(), ended_s=9, groups=(group(range(2)),))
    ranks[0] = replace(ranks[0], **changes_of_first)
    return diagnose(with_causes(Snapshot(tuple(ranks))))


GUARDED = """
    for batch in loader:
        loss.backward()  # B
        if {}:
            dist.barrier()  # A
"""
LEFT_LOOP = """
    for batch in loader:
        if rank == 0 and broken(batch):
            continue
        model(batch).backward()  # B
    {}  # A
"""
EVALUATES = """
    if {}:
        for batch in validation:
            model(batch)  # A
    dist.barrier()  # B
"""


@pytest.mark.parametrize(
    ("source", "first", "second", "words"),
    [
        (GUARDED.format("args.rank == 0"), BARRIER, BACKWARD, "under `if args.rank == 0`"),
        (GUARDED.format("loss > 7"), BARRIER, BACKWARD, "a barrier, under `if loss > 7`"),
        (LEFT_LOOP.format("dist.barrier()"), BARRIER, BACKWARD, "join()"),
        (LEFT_LOOP.format("dist.barrier()"), BARRIER, DDP_FORWARD, "join()"),
        (LEFT_LOOP.format("if ready: dist.barrier()"), BARRIER, BACKWARD, "join()"),
        (LEFT_LOOP.format("if local_rank != -1: dist.barrier()"), BARRIER, BACKWARD, "join()"),
        (LEFT_LOOP.format("if is_master: dist.barrier()"), BARRIER, BACKWARD, "out of the branch"),
        (LEFT_LOOP.format("dist.barrier()"), BARRIER, FSDP_FORWARD, "same number"),
        (EVALUATES.format("master_process"), DDP_FORWARD, BARRIER, "model.module"),
        (EVALUATES.format("wanted"), DDP_FORWARD, BARRIER, "model.module"),
        (EVALUATES.format("rank == 0"), FSDP_FORWARD, BARRIER, "`forward` on a sharded model"),
    ],
)
def test_the_advice_follows_the_source_and_only_uneven_batches_get_join(
    tmp_path, source, first, second, words
):
    advice = verdict_in(tmp_path, source, first, second).advice
    assert words in advice
    assert ("join()" in advice) == (words == "join()")


def test_ranks_that_finished_are_not_blamed_for_anothers_extra_loop(tmp_path):
    source = "if rank == 0:\n    for batch in data:\n        dist.all_reduce(x)  # A"
    verdict = verdict_in(tmp_path, source, (COLLECTIVE,), (), in_loop=True)
    assert (verdict.cause, verdict.culprits, verdict.suspects) == ("holdout_ended", (), (0, 1))
    assert (
        verdict.divergence == "in train.py, rank 0 is in `all_reduce` (line 3); rank 1 has finished"
    )
    unguarded = verdict_in(
        tmp_path, source.replace("rank == 0", "__name__"), (COLLECTIVE,), (), in_loop=True
    )
    assert unguarded.culprits == (1,)


@pytest.mark.parametrize("inner", [COLLECTIVE, Frame("/lib/python3.11/threading.py", 1, "join")])
def test_a_loop_is_taken_for_one_over_batches_only_if_a_collective_waits_in_it(inner):
    line = Frame("/job/train.py", 2, "<module>", "run(seed)")
    looping = stack_split.Side((rank(0, inner, line),), (line, inner))
    finished = stack_split.Side((rank(1, ended_s=9),), ())
    verdict = Verdict(Tier.DEADLOCK, Cause.HOLDOUT_ENDED)
    around = {"/job/train.py:2": (Block(1, loop=True),)}
    advice = mismatch_advice.refine(verdict, [looping, finished], around).advice
    assert ("numbers of batches" in advice) == (inner is COLLECTIVE)


def test_a_secret_in_a_condition_is_masked(tmp_path):
    verdict = verdict_in(tmp_path, GUARDED.format("login(token='hunter2')"), BARRIER, BACKWARD)
    assert "login(" in verdict.advice and "hunter2" not in verdict.advice


def library(*calls):
    """Innermost first, from `function:line` outermost first."""
    parts = (call.partition(":") for call in reversed(calls))
    return tuple(Frame(f"{PACKAGES}/lib/fit.py", int(n or 1), name) for name, _, n in parts)


def test_in_a_library_the_calls_are_named_past_its_private_functions():
    evaluating = (
        *BARRIER,
        *library("train", "_loop:9", "_maybe_log", "wrapper", "evaluate", "_go"),
    )
    training = (*BACKWARD, *library("train", "_loop:5", "training_step"))
    verdict = diagnose(Snapshot(tuple(mismatched(evaluating, training, training))))
    assert verdict.divergence == (
        "in `_loop` (lib/fit.py), rank 0 is in `evaluate` (line 9); ranks 1, 2 are in"
        " `training_step` (line 5)"
    )
    assert verdict.advice.startswith("only rank 0 is in `evaluate`")


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        (
            (*BARRIER, *library("run:8", "on_advance_end")),
            (*BACKWARD, *library("run:7", "advance")),
            "uneven",
        ),
        (
            (*BARRIER, *library("run", "sync:3")),
            (COLLECTIVE, *library("run", "sync:4")),
            "rank 0 is in `barrier` (fit.py:3); rank 1 is in `all_reduce` (fit.py:4)",
        ),
    ],
)
def test_a_trainers_own_loop_gets_no_join(first, second, words):
    advice = diagnose(Snapshot(tuple(mismatched(first, second)))).advice
    assert words in advice and "join" not in advice


def test_a_forked_rank_is_compared_from_where_it_began():
    started = Frame("/usr/lib/python3.11/multiprocessing/process.py", 1, "run")
    parent, child = library("main:1", "work:2", "save"), library("work:3", "step")
    sides = stack_split.find([rank(0, *parent), rank(1, *child, started, *library("main:2"))])
    assert [(side.frames[0].function, side.call) for side in sides] == [
        ("work", "save"),
        ("work", "step"),
    ]


STACKS = st.lists(st.sampled_from(["a:1", "a:2", "b:1", "wrapper:1", "_c:1"]), max_size=4)


@given(st.lists(STACKS, min_size=1, max_size=5))
def test_each_rank_is_on_one_side_and_sides_share_their_first_function(stacks):
    sides = stack_split.find([rank(n, *library("main", *calls)) for n, calls in enumerate(stacks)])
    assert bool(sides) == (len(set(map(tuple, stacks))) > 1)
    if sides:
        assert sorted(n for side in sides for n in side.numbers) == list(range(len(stacks)))
        assert len({side.frames[0].function for side in sides}) == 1
        assert all(side.call for side in sides) and len(sides) > 1


HEADERS = {
    "for x in y:": Block(0, True),
    "while z:": Block(0, True),
    "if a:": Block(0, False, "a"),
    "if b: pass\nelse:": Block(0, False, "b", False),
    "if c: return\nwith d:": Block(0, False, "c", False),
    "try: pass\nexcept E:": None,
    "def f():": None,
}


@given(st.lists(st.sampled_from(sorted(HEADERS)), max_size=6))
def test_the_blocks_around_a_line_are_those_since_its_function_began(headers):
    pieces = (textwrap.indent(piece, " " * n) for n, piece in enumerate([*headers, "call()"]))
    source, expected = "\n".join(pieces), []
    for header in headers:
        expected = [] if header == "def f():" else [*expected, *filter(None, [HEADERS[header]])]
    found = blocks.around(blocks.parse(source), source.count("\n") + 1)
    assert [replace(block, line=0) for block in found] == expected
