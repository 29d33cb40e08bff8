"""Known errors: the likely cause, the next step, and whether a restart can help."""

from functools import lru_cache

from ddpwatch.diagnose.errors import (
    chain,
    checkpoints,
    compilers,
    data,
    ddp,
    distributed,
    file_state,
    gpus,
    host,
    sharding,
    workers,
)
from ddpwatch.diagnose.errors.gpus import unsupported_gpu
from ddpwatch.diagnose.errors.pattern import ErrorPattern
from ddpwatch.model import Failure

__all__ = ["PATTERNS", "ErrorPattern", "classify", "kind_of", "unsupported_gpu"]

# The first match wins. Errors of the GPU and the host come early, since the others may quote them.
_FAMILIES = gpus, host, compilers, data, checkpoints, workers, sharding, ddp, distributed
PATTERNS = tuple(
    sorted((kind for family in _FAMILIES for kind in family.PATTERNS), key=lambda k: k.general)
)


@lru_cache(maxsize=4096)
def _match(error: chain.Error) -> ErrorPattern | None:
    return next((kind for kind in PATTERNS if kind.matches(*error)), None)


def _choose(errors: list[chain.Error], *, wraps: bool) -> ErrorPattern | None:
    own, *earlier = map(_match, errors)
    causes = [kind for kind in earlier if kind and (wraps or not kind.often_caught)]
    # Whatever fails in the handling of a lost connection is a victim's error, but for a GPU's.
    if own and not own.symptom and own not in gpus.PATTERNS and causes and causes[0].symptom:
        return causes[0]
    if own and (own.symptom or not own.general):
        return own
    known = [own, *causes] if own else causes
    # A general symptom is not passed over: that would turn a victim into a culprit.
    return next((k for k in known if k.symptom or not k.general), next(iter(known), None))


def classify(message: str) -> ErrorPattern | None:
    """Goes by a message alone, as `Type: message`. Returns None if it is not a known one."""
    return _choose(chain.unwrap(message), wraps=False)


def kind_of(failure: Failure) -> ErrorPattern | None:
    """Classifies an error by its type, words and frames, or else by those of its causes.

    The state of the file that it names counts too.
    """
    kind = _choose(chain.errors_in(failure), wraps=failure.wraps)
    return file_state.refine(kind, failure.file) if kind and failure.file else kind
