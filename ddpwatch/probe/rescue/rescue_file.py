"""rescue.pt: written atomically, checked before it replaces another, and read with weights_only.

The zip file's comment names the job and DDP's bucket order, so that the dict holds only what the
format promises.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import sys
import time
import zipfile
from typing import Any, Callable, Iterator

from .models import RescueError, model_in, torch

FORMAT, NAME, LOCK = 1, "rescue.pt", ".lock"
MAX_CHECKED_NUMEL = 1 << 22  # at a time, to bound the memory that the check takes
_PER_RANK_ARGUMENTS = ("--local_rank", "--local-rank")


def job_digest(objects: dict[str, Any], restart_args: list[str], alone: bool) -> str:
    """Equal when the same script is given the same arguments, and builds the same model."""
    words = [word for word in sys.argv[1:] if not word.startswith(_PER_RANK_ARGUMENTS)]
    if restart_args and words[-len(restart_args) :] == restart_args:
        del words[-len(restart_args) :]
    facts: list[object] = [os.path.basename(sys.argv[0]), words]
    if alone:  # processes that train side by side are trials of their own
        process = getattr(sys.modules.get("multiprocessing"), "current_process", None)
        facts += [os.environ.get("RANK", "0"), process()._identity if process else ()]
    for name, thing in sorted(objects.items()):
        if isinstance(thing, torch().optim.Optimizer):
            numbers = {k: v for k, v in thing.defaults.items() if isinstance(v, (float, tuple))}
            facts.append((name, type(thing).__name__, sorted(numbers.items())))
        elif thing is model_in(objects):
            facts.append([tuple(parameter.shape) for parameter in thing.parameters()])
    return hashlib.sha256(repr(facts).encode(errors="replace")).hexdigest()[:24]


def load(source: Any, name: str) -> dict[str, Any]:
    """From a path, its tensors are mapped and not yet read."""
    try:
        mapped = isinstance(source, str)
        state = torch().load(source, map_location="cpu", weights_only=True, mmap=mapped)
    except Exception as error:
        reason = getattr(error, "strerror", None) or type(error).__name__
        raise RescueError(damaged(name, reason)) from None
    if not isinstance(state, dict) or {type(state.get(k)) for k in ("format", "step")} != {int}:
        raise RescueError(damaged(name, "it has no `format` and `step`"))
    if state["format"] != FORMAT:
        raise RescueError(f"{name} has format {state['format']}; upgrade ddpwatch to read it")
    return state


def damaged(name: str, reason: str) -> str:
    return (
        f"{name} is damaged, or no rescue ({reason}). It is kept; move it away to go on without it"
    )


def _tensors(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, (dict, list, tuple)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors(item, f"{path}.{key}" if path else str(key))
    elif torch().is_tensor(value) and (value.is_floating_point() or value.is_complex()):
        yield path, value


def check_finite(state: dict[str, Any], learnt: tuple[str, ...]) -> None:
    """What is `learnt` must be finite. Anything else, such as a mask, may hold infinities."""
    for path, tensor in _tensors(state, ""):
        values = tensor.coalesce().values() if tensor.is_sparse else tensor
        for piece in values.reshape(-1).split(MAX_CHECKED_NUMEL):
            piece = piece.float() if piece.element_size() == 1 else piece
            if piece.sum().isfinite():  # much the fastest test, but large numbers can fail it
                continue
            if piece.isnan().any() or (f"{path}.".startswith(learnt) and piece.isinf().any()):
                raise RescueError(f"{path} is not finite at step {state['step']}")


def _lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # where a file system has no locks, the rename is still atomic
        return not isinstance(error, BlockingIOError)
    return True


class RescueFile:
    def __init__(self, folder: str, job: str, bucket_order: Callable[[], list[int]] = list) -> None:
        self._folder, self._job, self._bucket_order = folder, job, bucket_order
        self.path = os.path.join(folder, NAME)

    def read(self) -> tuple[dict[str, Any], dict[str, Any]] | None:
        """The state and the comment. None if there is no file; RescueError if it is damaged."""
        if not os.path.lexists(self.path):
            return None
        state = load(self.path, self.path)
        try:
            with zipfile.ZipFile(self.path) as archive:
                return state, dict(json.loads(archive.comment or b"{}"))
        except (OSError, ValueError, TypeError, zipfile.BadZipFile) as error:
            raise RescueError(damaged(self.path, type(error).__name__)) from None

    def foreign(self, comment: dict[str, Any]) -> str | None:
        """A file that has been saved again has no comment, and is taken by its contents alone."""
        if comment.get("job", self._job) == self._job:
            return None
        return (
            f"{self.path} is another job's: its script, arguments, model or optimizer differ. It is"
            " neither loaded nor replaced; give each job its own --rescue folder"
        )

    def check_sums(self) -> None:
        """torch.load does not, so it would load weights that have decayed on disk."""
        try:
            with zipfile.ZipFile(self.path) as archive:
                checked = any(entry.CRC for entry in archive.infolist())  # a script can turn it off
                bad = checked and archive.testzip()
        except (OSError, zipfile.BadZipFile) as error:
            bad = type(error).__name__
        if bad:
            raise RescueError(damaged(self.path, f"a checksum is wrong, in {bad}"))

    @contextlib.contextmanager
    def locked(self, limit_s: float) -> Iterator[bool]:
        """Ranks that fail together all come to save, one at a time. False if the time ran out."""
        os.makedirs(self._folder, mode=0o700, exist_ok=True)
        descriptor = os.open(os.path.join(self._folder, LOCK), os.O_RDWR | os.O_CREAT, 0o600)
        try:
            deadline = time.monotonic() + limit_s
            while not (taken := _lock(descriptor)) and time.monotonic() < deadline:
                time.sleep(0.02)
            yield taken
        finally:
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked worker may have a copy
            os.close(descriptor)

    @contextlib.contextmanager
    def draft(self, state: dict[str, Any], rank: int) -> Iterator[dict[str, Any]]:
        """Yields what was written, read back. It becomes the rescue unless the block raises."""
        prefix = f".{NAME}.{os.uname().nodename}."
        for name in os.listdir(self._folder):
            if name.startswith(prefix):  # left by a rank of this node that was killed as it wrote
                os.unlink(os.path.join(self._folder, name))
        path = os.path.join(self._folder, f"{prefix}{os.getpid()}")
        facts = {"job": self._job, "rank": rank, "bucket_order": self._bucket_order()}
        comment = json.dumps(facts).encode()
        try:
            with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), "r+b") as file:
                torch().save(state, file)
                file.seek(-2, os.SEEK_END)  # a zip file ends with the length of its comment
                file.write(len(comment).to_bytes(2, "little") + comment)
                file.flush()
                os.fsync(file.fileno())
            try:
                written = load(path, NAME)
            except RescueError:
                raise RescueError(
                    "a state_dict() holds objects that weights_only can't load; use tensors,"
                    " numbers, strings, lists and dicts"
                ) from None
            yield written
            os.replace(path, self.path)
        finally:
            with contextlib.suppress(OSError):
                os.unlink(path)
