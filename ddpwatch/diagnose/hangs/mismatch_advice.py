"""The rules that choose the advice for ranks that are out of step, from where their stacks part."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ddpwatch import text
from ddpwatch.diagnose.evidence import phases, stack_split
from ddpwatch.diagnose.evidence.stack_split import Side
from ddpwatch.diagnose.hangs.advice import OTHER_CALLS, OTHER_GROUPS, Advice
from ddpwatch.diagnose.verdicts import are, ordered
from ddpwatch.model import Block, Cause, Frame, Phase, Verdict

Blocks = Mapping[str, tuple[Block, ...]]

CAUSES = (Cause.COLLECTIVE_MISMATCH, Cause.HOLDOUT_ENDED)
_SAVES = ("save_checkpoint", "save_state", "save_model", "save_16bit_model")
_COMPILER = ("/torch/_dynamo/convert_frame.py", "/torch/_inductor/compile_fx.py")
_ON_RANK = re.compile(
    r"(?<![a-z])rank(?![a-z])|_zero\b|process_index|(?<![a-z])is_?(local_)?(main|master|chief|primary|lead)"
    r"|(main|master)_(process|proc|node)|^(not )?(\w+\.)*(main|master)$",
    re.I,
)
_SAME_ON_ALL = re.compile(r"__name__|rank\w*(\(\))? (!= -1|== -1|>= 0|> -1|is( not)? None)$", re.I)
_RANK_ZERO_DECORATOR = "/rank_zero.py"
_C10D = "/torch/distributed/"
_SHARDING = re.compile(r"/torch/distributed/(fsdp|_?tensor|_composable/fsdp)/|/deepspeed/runtime/")
_GATHERS_SHARDS = re.compile(r"state_dict|full_tensor|summon_full|save|clip_grad_norm")
_ACCELERATE_COLLECTIVES = ("gather", "gather_object", "reduce", "pad_across_processes")
_EPOCH_END = re.compile(
    r"on_(advance|run|train|train_epoch|epoch)_end|_?teardown|_finalize_training"
)
_EVALUATION = re.compile(r"^_?(run_)?(eval|valid|predict)")
_IN_STEP = (Phase.FORWARD, Phase.BACKWARD, Phase.OPTIMIZER)


@dataclass(frozen=True, slots=True)
class _Path:
    """How one side came to its call: the loops and conditions that no other side is in."""

    side: Side
    blocks: tuple[tuple[Frame, Block], ...]
    in_outer_loop: bool  # all sides are in one loop, such as that over the epochs

    @property
    def rank_condition(self) -> str | None:
        """Returns a condition on the rank that took this side, and no other, to its call."""
        looping = False
        for frame, block in self.blocks:
            looping = looping or block.loop
            # A `continue` or a `break` that this side did not take is the other side's fault.
            others_left = looping and self.trains and not block.taken
            if not block.loop and _ON_RANK.search(block.condition) and not others_left:
                return _quote(frame, block)
        return ", under rank_zero_only" if self.within(_RANK_ZERO_DECORATOR) else None

    @property
    def own_loop(self) -> Block | None:
        """Returns the loop that it is in and the others are not, if no `if` took it there."""
        frame, block = next(((f, b) for f, b in self.blocks if b.taken), (None, None))
        if frame is None or block is None or not block.loop:
            return None
        outer = self.side.frames[: self.side.frames.index(frame)]
        over_layers = any(f.file.endswith("/nn/modules/module.py") for f in outer)
        return None if over_layers else block

    @property
    def own_condition(self) -> str | None:
        """Returns the user's outermost condition that only this side has taken."""
        own = ((f, b) for f, b in self.blocks if phases.is_users(f.file) and b.taken and not b.loop)
        return next((_quote(frame, block) for frame, block in own), None)

    @property
    def who(self) -> str:
        return f"only {are(self.side.numbers)}"

    @property
    def is_sharded(self) -> bool:
        return any(_SHARDING.search(frame.file) for frame in self.side.frames)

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
        own += [(frame, block) for frame in inner for block in around(frame)]
        paths.append(_Path(side, tuple(own), any(block.loop for block in shared)))
    return paths


def _by_library(path: _Path) -> str | None:
    """Explains calls that are collectives without looking like one."""
    call = path.side.call
    frames = path.side.frames
    if path.within("/logger_connector/result.py"):
        return Advice.LOG_SYNC.says(who=path.who)
    if path.within("/torchmetrics/"):
        return Advice.METRIC.says(who=path.who)
    if any(path.within(file) for file in _COMPILER):
        return Advice.COMPILES.says(who=path.who)
    of_library = [frame.function for frame in frames[1:] if not phases.is_users(frame.file)]
    if save := next((name for name in of_library if name in _SAVES), None):
        return Advice.LIBRARY_SAVE.says(who=path.who, call=save)
    evaluates = call in of_library and _EVALUATION.match(call) and not path.within("/pipelining/")
    if evaluates or path.within("/accelerate/utils/operations.py", *_ACCELERATE_COLLECTIVES):
        return Advice.GATHERS.says(who=path.who, call=call)
    return None


def _in_branch(path: _Path, condition: str) -> str:
    call = path.side.call
    who = path.who
    if path.within("/torch/distributed/pipelining/"):
        return Advice.PIPELINE.says(who=who, call=call, condition=condition)
    sharded = Advice.SHARDED.says(who=who, call=call) if path.is_sharded else None
    if advice := _by_library(path) or sharded:
        return f"{advice} It got there{condition.removeprefix(',')}."
    if path.within("/distributed_c10d.py", "barrier", "monitored_barrier"):
        what = "a barrier" if "barrier" in call else f"`{call}`, a barrier"
        return Advice.BARRIER.says(who=who, call=what, condition=condition)
    if path.phase is not Phase.BACKWARD and path.within("/nn/parallel/distributed.py"):
        return Advice.WRAPPER.says(who=who, condition=condition)
    return Advice.IN_BRANCH.says(who=who, call=call, condition=condition)


def _uneven(path: _Path, others: Sequence[int]) -> str:
    """`path` is still in its loop."""
    if not path.trains and path.phase is not Phase.DEVICE:
        return Advice.LOOPS_LONGER.says(who=path.who, call=path.side.call)
    advice = Advice.LEFT_SHARDED_LOOP if path.is_sharded else Advice.LEFT_LOOP
    return advice.says(others=text.name_ranks(others))


def _is_past(side: Side, path: _Path) -> bool:
    """Says whether that side has been through the loop that `path` is still in."""
    if not side.frames or side.frames[0].line > path.side.frames[0].line:
        return True
    # Further up in the source, it is either in the next epoch or has yet to begin the first.
    return path.in_outer_loop and (not path.trains or all(rank.steps for rank in side.ranks))


def _describe(paths: Sequence[_Path]) -> str:
    """Says what each side called, and under which condition."""
    parts = []
    for path in paths[: stack_split.MAX_SIDES_SHOWN]:
        frame = phases.users_frame(path.side.frames[::-1]) or path.side.frames[0]
        at = f"{frame.file.rpartition('/')[2]}:{frame.line}"
        condition = path.rank_condition or path.own_condition or ""
        parts.append(f"{are(path.side.numbers)} in `{path.side.call}` ({at}){condition}")
    return "; ".join(parts)


def _skips_layer(paths: Sequence[_Path]) -> bool:
    """Says whether the sides part inside a `forward`, and each gathers a layer's shards."""
    in_forward = len(paths) > 1 and paths[0].side.frames[0].function == "forward"
    return in_forward and all(path.is_sharded and path.trains for path in paths)


def _unusual(paths: Sequence[_Path]) -> list[_Path]:
    """Lists the sides that may hold the extra call. A training step is the least likely to."""
    return sorted((p for p in paths if p.communicates), key=lambda p: p.trains)


def _by_rank_condition(paths: Sequence[_Path]) -> tuple[str, _Path] | None:
    for path in _unusual(paths):
        if (condition := path.rank_condition) and path.phase is not Phase.BACKWARD:
            return _in_branch(path, condition), path
    return None


def _by_loop(sides: Sequence[Side], paths: Sequence[_Path]) -> str | None:
    for path in sorted(paths, key=lambda path: not path.trains):
        others = [side for side in sides if side is not path.side]
        waits_there = path.communicates or path.phase is Phase.DEVICE
        if waits_there and path.own_loop and all(_is_past(side, path) for side in others):
            return _uneven(path, [number for side in others for number in side.numbers])
    return None


def _by_call(paths: Sequence[_Path]) -> str | None:
    for path in _unusual(paths):
        if advice := _by_library(path):
            return advice
        if path.is_sharded and any(
            _GATHERS_SHARDS.search(f.function) for f in path.side.frames[1:]
        ):
            return Advice.SHARDED.says(who=path.who, call=path.side.call)
    for path in _unusual(paths):
        if (condition := path.own_condition) and path.phase is not Phase.BACKWARD:
            return _in_branch(path, condition)
    return None


def _by_steps(sides: Sequence[Side], paths: Sequence[_Path]) -> str | None:
    for path in paths:
        done = path.side.ranks[0].steps or 0
        behind = [r.rank for side in sides for r in side.ranks if 0 < (r.steps or 0) < done]
        if path.trains and behind and not any(p.trains for p in paths if p is not path):
            return _uneven(path, behind)
    ended = next((path.side for path in paths if _EPOCH_END.fullmatch(path.side.call)), None)
    if ended and any(path.trains for path in paths):
        return Advice.EPOCH_OVER.says(who=are(ended.numbers), call=ended.call)
    return None


def refine(verdict: Verdict, sides: Sequence[Side], blocks: Blocks) -> Verdict:
    """Replaces the verdict's advice, if the stacks and their source show more than it says."""
    is_cycle = verdict.cause is Cause.WAIT_CYCLE
    if not sides or not (is_cycle or verdict.cause in CAUSES):
        return verdict
    paths = _paths(sides, blocks)
    if _skips_layer(paths):
        return replace(verdict, advice=Advice.SKIPPED_LAYER.says(sides=_describe(paths)))
    apart = [] if len(paths) > 1 and len({path.side.call for path in paths}) == 1 else paths
    # Groups that only libraries use say nothing of the mistake, so the usual rules apply to them.
    if is_cycle and verdict.advice != Advice.DIFFERENT_CALLS.says(sides=OTHER_GROUPS):
        return _refine_cycle(verdict, apart)
    advice, guarded = _by_rank_condition(apart) or (None, None)
    advice = advice or _by_loop(sides, paths) or _by_call(apart) or _by_steps(sides, paths)
    if advice is None and len(paths) > 1 and "model.module" not in verdict.advice:
        advice = Advice.DIFFERENT_CALLS.says(sides=_describe(paths))
    verdict = replace(verdict, advice=advice or verdict.advice)
    extra = guarded.side.numbers if guarded else []
    # Ranks that finished are not at fault for a call that as few others made under a condition.
    if verdict.cause is Cause.HOLDOUT_ENDED and 0 < len(extra) <= len(verdict.culprits):
        return replace(verdict, culprits=(), suspects=ordered([*verdict.culprits, *extra]))
    return _blame_guarded(verdict, guarded, paths) if guarded else verdict


def _blame_guarded(verdict: Verdict, guarded: _Path, paths: Sequence[_Path]) -> Verdict:
    """Settles a tie, if a minority is under a condition on the rank and nobody else is."""
    own = set(guarded.side.numbers)
    others = [path for path in paths if path is not guarded]
    is_minority = len(own) < sum(len(path.side.ranks) for path in others)
    if verdict.culprits or not is_minority or any(path.rank_condition for path in others):
        return verdict
    waiting = {*verdict.waiting, *verdict.suspects} - own
    return replace(verdict, culprits=ordered(own), suspects=(), waiting=ordered(waiting))


def _refine_cycle(verdict: Verdict, paths: Sequence[_Path]) -> Verdict:
    """A send or a subgroup is under a condition on the rank by design; a schedule is not."""
    for path in paths:
        condition = path.rank_condition or path.own_condition
        if condition and path.within("/torch/distributed/pipelining/"):
            return _blame_guarded(replace(verdict, advice=_in_branch(path, condition)), path, paths)
    is_general = verdict.advice == Advice.DIFFERENT_CALLS.says(sides=OTHER_CALLS)
    if is_general and len(paths) > 1:
        return replace(verdict, advice=Advice.DIFFERENT_CALLS.says(sides=_describe(paths)))
    return verdict
