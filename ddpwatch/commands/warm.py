"""--warm-restart: gives a job its standbys, or says why it can have none."""

import contextlib
from collections.abc import Iterator

from ddpwatch.jobs import standbys
from ddpwatch.observe.heartbeats import Heartbeats
from ddpwatch.watchdog.parts import Parts

_PAST_SETUP = 5  # collectives; DDP's constructor makes fewer


def _under_way(heartbeats: Heartbeats) -> bool:
    beats = filter(None, map(heartbeats.read, heartbeats.senders()[0]))
    return any(b.steps or b.heartbeats or (b.collectives or 0) >= _PAST_SETUP for b in beats)


@contextlib.contextmanager
def standing_by(parts: Parts) -> Iterator[None]:
    job, say = parts.job, parts.events.notice
    with contextlib.ExitStack() as stack:
        if not parts.settings.warm_restart:
            pass
        elif not isinstance(job, standbys.Launcher):
            say(standbys.unavailable("only under `ddpwatch torchrun` are the ranks ours to start"))
        elif reason := standbys.unusable(job.arguments):
            say(standbys.unavailable(reason))
        else:
            job.standbys = standbys.Standbys(job.probe, lambda: _under_way(parts.heartbeats), say)
            stack.callback(job.standbys.close)
        yield
