"""Recognises mismatched collectives that ended in a crash, and the ranks on each side.

gloo aborts whichever rank receives more than it expects, from a thread that runs no Python, and
says why only on stderr. So the ranks' stacks decide who made the odd call, not who died.
"""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from ddpwatch.diagnose.evidence import phases
from ddpwatch.diagnose.evidence.waits import Ranks
from ddpwatch.diagnose.verdicts import minority, place
from ddpwatch.model import Frame, Phase, RankSample

SUDDEN_S = 60.0  # an abort after a longer wait may be a backend's timeout
# A rank can leave these before its peers have, and go on to its next call.
_ONE_WAY = {"broadcast", "reduce", "scatter", "gather", "send", "recv"}
_COMMUNICATES = re.compile(
    r"/torch/distributed/(_functional_collectives|distributed_c10d|tensor/_redistribute"
    r"|fsdp/.*(_collectives|_param_group|_flat_param))|/deepspeed/(comm|runtime/zero)/"
)

CallPath = tuple[tuple[str, int | str], ...]  # files' names and places, innermost first


@dataclass(frozen=True, slots=True)
class AbortedCollective:
    involved: list[int]
    culprits: set[int]  # none in a tie
    sides: int  # how many different calls were seen


def died_in_native_thread(rank: RankSample) -> bool:
    """Says whether faulthandler shows that no Python thread took the fatal signal."""
    in_python = any(thread.name == "current thread" for thread in rank.threads)
    return not (rank.alive or rank.failure or in_python) and rank.training_thread is not None


def _is_librarys(frame: Frame) -> bool:
    return not phases.is_users_line(frame)


def waits_in(rank: RankSample) -> Phase | None:
    """Returns the phase in which it stands or failed, if it can wait for a peer there."""
    where = phases.where(rank, at_raise=True)
    # Under DTensor or DeepSpeed, torch's dispatcher or the library's own code may be innermost.
    if where and where.phase is not Phase.BACKWARD:
        inner = itertools.takewhile(_is_librarys, phases.shown_stack(rank, at_raise=True))
        if any(_COMMUNICATES.search(frame.file) for frame in inner):
            return Phase.COLLECTIVE
    return where.phase if where and where.phase in (Phase.COLLECTIVE, Phase.BACKWARD) else None


def _in_c10d(frame: Frame) -> bool:
    """There, the line only tells whether a rank has yet queued the call, and waits for it."""
    return frame.file.endswith("/distributed_c10d.py")


def _call_path(rank: RankSample) -> CallPath:
    failure = phases.failure_of(rank)
    frames = failure.frames if failure and failure.frames else phases.acting(rank)[1]
    # `raise error` in a handler adds a second entry for its frame to a traceback.
    return tuple(
        (frame.file.rpartition("/")[2], frame.function if _in_c10d(frame) else frame.line)
        for inner, frame in zip((None, *frames), frames, strict=False)
        if not inner or (inner.file, inner.function) != (frame.file, frame.function)
    )


def _sides(waiters: Sequence[RankSample], *, whole_stack: bool) -> list[list[int]]:
    """Ranks by their call. Under a framework, only the whole stack tells two calls apart."""
    paths = {}
    for rank in waiters:
        line = place(phases.where(rank, at_raise=True))
        paths[rank.rank] = (line and line[1], _call_path(rank) if whole_stack else (line,))
    # A traceback ends where it was caught, and faulthandler's dump after 100 frames.
    depth = min((len(path) for _, path in paths.values()), default=0)
    sides: dict[object, list[int]] = {}
    for number, (own_line, path) in paths.items():
        sides.setdefault((own_line, path[:depth]), []).append(number)
    return list(sides.values())


def uses_gloo(ranks: Ranks, failed: Sequence[RankSample]) -> bool:
    """Says whether they failed in gloo, where a rank stands at the very call that it waits for."""
    failures = (rank.failure for rank in ranks.values() if rank.failure)
    if any("gloo" in words for f in failures for words in (f.message, *f.causes)):
        return True
    return all(not rank.cuda and rank.idle_s < SUDDEN_S for rank in failed)


def find(ranks: Ranks, failed: Sequence[RankSample]) -> AbortedCollective | None:
    """`failed` were aborted by a native thread, or raised an error that names a mismatch."""
    gloo = uses_gloo(ranks, failed)
    numbers = {rank.rank for rank in failed}
    waiters = list(filter(waits_in, ranks.values()))
    sides = _sides(waiters, whole_stack=gloo)
    involved = [rank.rank for rank in waiters]
    if len(sides) > 1:
        culprits = minority(sides, len(ranks) - len(waiters))
        stack = (frame for rank in failed for frame in phases.acting(rank)[1][:2])
        one_way = any(frame.function in _ONE_WAY for frame in stack)
        # If a survivor shares that call, the mismatch may be there, and the minority only ahead.
        if one_way and not culprits & numbers and set(involved) - culprits - numbers:
            culprits = set()
        return AbortedCollective(involved, culprits, len(sides))
    # In backward, other native threads run too, and DDP has already compared the sizes.
    explicit = all(waits_in(rank) is Phase.COLLECTIVE for rank in failed)
    known = all(rank.failure or rank.exit_code is not None for rank in failed)
    elsewhere = any(r.alive and r.ended_s is None and not waits_in(r) for r in ranks.values())
    if gloo and explicit and known and len(ranks) > 1 and not elsewhere:
        return AbortedCollective(list(ranks), set(), 1)
    return None
