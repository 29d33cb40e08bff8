"""--warm-restart: gives a job its standbys, or says why it can have none."""

import contextlib
from collections.abc import Iterator

from ddpwatch.jobs.standby import pool
from ddpwatch.observe.heartbeats import Heartbeats
from ddpwatch.watchdog.context import RunContext

_PAST_SETUP = 5  # collectives; DDP's constructor makes fewer


def _under_way(heartbeats: Heartbeats) -> bool:
    beats = filter(None, map(heartbeats.read, heartbeats.senders()[0]))
    return any(b.steps or b.heartbeats or (b.collectives or 0) >= _PAST_SETUP for b in beats)


@contextlib.contextmanager
def standing_by(context: RunContext) -> Iterator[None]:
    job, say = context.job, context.events.emit
    with contextlib.ExitStack() as stack:
        if not context.settings.warm_restart:
            pass
        elif not isinstance(job, pool.Launcher):
            say(pool.unavailable("only under `ddpwatch torchrun` are the ranks ours to start"))
        elif reason := pool.unusable(job.arguments):
            say(pool.unavailable(reason))
        else:
            job.standbys = pool.Standbys(job.probe, lambda: _under_way(context.heartbeats), say)
            stack.callback(job.standbys.close)
        yield
