"""The fix for ranks that made different collective calls, chosen from where their stacks part."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ddpwatch import text
from ddpwatch.diagnose.evidence import phases, stack_split
from ddpwatch.diagnose.evidence.stack_split import Side
from ddpwatch.diagnose.verdicts import are, ordered
from ddpwatch.model import Block, Cause, Frame, Phase, Verdict

Blocks = Mapping[str, tuple[Block, ...]]

CAUSES = (Cause.COLLECTIVE_MISMATCH, Cause.HOLDOUT_ENDED)
_ON_RANK = re.compile(
    r"(?<![a-z])rank(?![a-z])|_zero\b|process_index|(?<![a-z])is_?(local_)?(main|master|chief|primary|lead)"
    r"|(main|master)_(process|proc|node)|^(not )?(\w+\.)*(main|master)$",
    re.I,
)
_SAME_ON_ALL = re.compile(r"__name__|rank\w*(\(\))? (!= -1|== -1|>= 0|> -1|is( not)? None)$", re.I)
_RANK_ZERO_DECORATOR, _C10D = "/rank_zero.py", "/torch/distributed/"
_SHARDING = re.compile(r"/torch/distributed/(fsdp|_?tensor|_composable/fsdp)/|/deepspeed/runtime/")
_GATHERS_SHARDS = re.compile(r"state_dict|full_tensor|summon_full|save|clip_grad_norm")
_ACCELERATE_COLLECTIVES = ("gather", "gather_object", "reduce", "pad_across_processes")
_EPOCH_END = re.compile(
    r"on_(advance|run|train|train_epoch|epoch)_end|_?teardown|_finalize_training"
)
_EVALUATION = re.compile(r"^_?(run_)?(eval|valid|predict)")
_IN_STEP = (Phase.FORWARD, Phase.BACKWARD, Phase.OPTIMIZER)
_JOIN = (
    "uneven batches, or a step skipped on some ranks only. Give every rank the same number of"
    " batches, or wrap the loop in DDP's join(); and all-reduce any decision to skip."
)


@dataclass(frozen=True, slots=True)
class _Path:
    """How one side came to its call: the loops and conditions that no other side is in."""

    side: Side
    blocks: tuple[tuple[Frame, Block], ...]

    @property
    def rank_condition(self) -> str | None:
        """A condition on the rank that took this side, and no other, to its call."""
        looping = False
        for frame, block in self.blocks:
            looping = looping or block.loop
            # A `continue` or a `break` that this side did not take is the other side's fault.
            others_left = looping and self.trains and not block.taken
            if not block.loop and _ON_RANK.search(block.condition) and not others_left:
                return _quote(frame, block)
        return ", under rank_zero_only" if self.within(_RANK_ZERO_DECORATOR) else None

    @property
    def loops_alone(self) -> bool:
        """True if it is in a loop that the others are not in, and no `if` took it there."""
        frame, block = next(((f, b) for f, b in self.blocks if b.taken), (None, None))
        if frame is None or block is None or not block.loop:
            return False
        outer = self.side.frames[: self.side.frames.index(frame)]
        return not any(f.file.endswith("/nn/modules/module.py") for f in outer)  # not over layers

    @property
    def phase(self) -> Phase:
        where = phases.where(self.side.ranks[0], at_raise=True)
        return where.phase if where else Phase.UNKNOWN

    @property
    def trains(self) -> bool:
        return self.phase in _IN_STEP or self.within("/nn/modules/module.py", "_wrapped_call_impl")

    @property
    def communicates(self) -> bool:
        """Under NCCL a rank runs ahead, and may stand far from the call that went wrong."""
        return self.trains or self.within(_C10D)

    def within(self, file: str, *functions: str) -> bool:
        return any(
            file in f.file and (not functions or f.function in functions) for f in self.side.frames
        )


def _quote(frame: Frame, block: Block) -> str:
    at = f"{frame.file.rpartition('/')[2]}:{block.line}"
    return f", {'under' if block.taken else 'by not taking'} `if {block.condition}` ({at})"


def _paths(sides: Sequence[Side], blocks: Blocks) -> list[_Path]:
    def around(frame: Frame) -> list[Block]:
        found = blocks.get(f"{frame.file}:{frame.line}", ())
        return [block for block in found if not _SAME_ON_ALL.search(block.condition)]

    # A side that has finished the script is in no block.
    shared = set.intersection(*({*around(s.frames[0])} if s.frames else set() for s in sides))
    paths = []
    for side in (side for side in sides if side.frames):
        common, *inner = stack_split.deciding_frames(side)
        own = [(common, block) for block in around(common) if block not in shared]
        paths.append(_Path(side, (*own, *((f, block) for f in inner for block in around(f)))))
    return paths


def _by_library(path: _Path, who: str) -> str | None:
    """Calls that are collectives without looking like one."""
    call = path.side.call
    if path.within("/logger_connector/result.py"):
        return (
            f"{who} in a `self.log(..., sync_dist=True)` that the others did not make. Log it on"
            " every rank, or pass rank_zero_only=True in place of sync_dist. If all ranks do log"
            " it, give them the same number of batches."
        )
    if path.within("/torchmetrics/"):
        return (
            f"{who} in a metric's `compute`, which syncs with every rank. Call compute() on all"
            " ranks and print on one, or make the metric with sync_on_compute=False."
        )
    in_library = any(f.function == call and not phases.is_users(f.file) for f in path.side.frames)
    evaluates = in_library and _EVALUATION.match(call)
    if evaluates or path.within("/accelerate/utils/operations.py", *_ACCELERATE_COLLECTIVES):
        return (
            f"{who} in `{call}`, which gathers from every rank. Run it on all ranks, and use the"
            " result on one."
        )
    return None


def _sharded(path: _Path, who: str) -> str | None:
    if not any(_SHARDING.search(frame.file) for frame in path.side.frames):
        return None
    return (
        f"{who} in `{path.side.call}` on a sharded model, which needs every rank's shard. Run it on"
        " all ranks, and save or print the result on one."
    )


def _in_branch(path: _Path, condition: str) -> str:
    call, who = path.side.call, f"only {are(path.side.numbers)}"
    if advice := _by_library(path, who) or _sharded(path, who):
        return f"{advice} It got there{condition.removeprefix(',')}."
    if path.within("/distributed_c10d.py", "barrier", "monitored_barrier"):
        what = "a barrier" if "barrier" in call else f"`{call}`, a barrier"
        return f"{who} in {what}{condition}. Every rank must reach it: move it out of the branch."
    if path.phase is not Phase.BACKWARD and path.within("/nn/parallel/distributed.py"):
        return (
            f"{who} in the DDP wrapper's forward{condition}, and that broadcasts buffers. Evaluate"
            " with model.module, or on every rank."
        )
    return (
        f"{who} in `{call}`{condition}, and that needs every rank. Call it on all ranks, and use"
        " the result on one."
    )


def _uneven(path: _Path, others: Sequence[int]) -> str:
    """`path` is still in its loop."""
    if path.trains or path.phase is Phase.DEVICE:
        joins = not _sharded(path, "")  # join() is DDP's alone
        fix = _JOIN if joins else "uneven batches. Give every rank the same number of them."
        return f"{text.name_ranks(others)} left the loop early: {fix}"
    return (
        f"only {are(path.side.numbers)} still in the loop around `{path.side.call}`: the ranks have"
        " different numbers of batches. Give each the same number, or move the collective after"
        " the loop."
    )


def _unusual(paths: Sequence[_Path]) -> list[_Path]:
    """Those that may hold the extra call, the likeliest first. A training step is the usual one."""
    return sorted((p for p in paths if p.communicates), key=lambda p: p.trains)


def _choose(sides: Sequence[Side], paths: Sequence[_Path]) -> tuple[str, _Path | None] | None:
    """The advice, and the side whose condition on the rank is the fault, if there is one."""
    everyone = {number for side in sides for number in side.numbers}
    one_call = len(paths) > 1 and len({path.side.call for path in paths}) == 1
    unusual = [] if one_call else _unusual(paths)
    for path in unusual:
        if (condition := path.rank_condition) and path.phase is not Phase.BACKWARD:
            return _in_branch(path, condition), path
    for path in sorted(paths, key=lambda path: not path.trains):
        if path.loops_alone:
            return _uneven(path, sorted(everyone - set(path.side.numbers))), None
    for path in unusual:
        who = f"only {are(path.side.numbers)}"
        gathers = any(_GATHERS_SHARDS.search(frame.function) for frame in path.side.frames[1:])
        if advice := _by_library(path, who) or (gathers and _sharded(path, who)):
            return advice, None
    for path in unusual:
        own = [(f, b) for f, b in path.blocks if phases.is_users(f.file) and b.taken and not b.loop]
        if own and path.phase is not Phase.BACKWARD:
            return _in_branch(path, _quote(*own[0])), None
    for path in paths:
        done = path.side.ranks[0].steps or 0
        behind = [rank.rank for side in sides for rank in side.ranks if (rank.steps or 0) < done]
        if path.trains and behind:
            return _uneven(path, behind), None
    return None


def _general(advice: str, paths: Sequence[_Path]) -> str:
    """Where no loop or condition explains it."""
    ended = next((path.side for path in paths if _EPOCH_END.fullmatch(path.side.call)), None)
    if ended and any(path.trains for path in paths):
        return (
            f"{are(ended.numbers)} past the end of the epoch, in `{ended.call}`, while others still"
            " train: uneven batches. Give every rank the same number, as a DistributedSampler does."
        )
    if len(paths) < 2:
        return advice
    direct = all(path.side.frames[1:2] and _C10D in path.side.frames[1].file for path in paths)
    if direct and not phases.is_users(paths[0].side.frames[0].file):
        advice = (
            "the ranks are one call apart in a library's code, so one made an extra collective"
            " earlier. Look for a barrier, save_checkpoint or log under a condition on the rank."
        )
    calls = {path.side.call: path.side for path in paths[: stack_split.MAX_SIDES_SHOWN]}
    named = "; ".join(f"{are(side.numbers)} in `{call}`" for call, side in calls.items())
    return f"{advice} Here, {named}." if len(calls) > 1 else advice


def refine(verdict: Verdict, sides: Sequence[Side], blocks: Blocks) -> Verdict:
    if not sides or verdict.cause not in CAUSES:
        return verdict
    paths = _paths(sides, blocks)
    advice, guarded = _choose(sides, paths) or (_general(verdict.advice, paths), None)
    verdict, extra = replace(verdict, advice=advice), guarded.side.numbers if guarded else []
    # Ranks that finished are not at fault for a call that as few others made under a condition.
    if verdict.cause is Cause.HOLDOUT_ENDED and 0 < len(extra) <= len(verdict.culprits):
        return replace(verdict, culprits=(), suspects=ordered([*verdict.culprits, *extra]))
    return verdict
