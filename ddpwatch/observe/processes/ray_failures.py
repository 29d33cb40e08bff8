"""Which rank of a Ray Train job failed, which only the driver's exception says.

Ray catches a rank's exception, and then ends every worker alike, as it does after a success too.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

from ddpwatch.model import Failure, Frame
from ddpwatch.observe.processes.rank_assignment import Process

_ENDED_BY_RAY = (1, None)
_WORKER_FAILED = re.compile(r"WorkerGroupError|TrainingFailedError|Ray\w+Error|ActorDiedError")
_IN_WORKER = re.compile(r"/ray/(train/|_private/workers/)")
_HEADING = re.compile(r"^\[Rank ([\d, ]{1,2000}) Error Snippet\]:$", re.M)
_FRAME = re.compile(r'^  File "(.+)", line (\d{1,9}), in (.+)(?:\n    (.*))?', re.M)
_RAISED = re.compile(r"^(?:\w+\.)*([A-Z]\w*)(?:: (.*)|$)", re.M)


def parse(message: str) -> dict[int, Failure]:
    """Returns each rank's exception, from the tracebacks in the driver's."""
    failures = {}
    (_, *parts) = _HEADING.split(message)
    for ranks, snippet in zip(parts[::2], parts[1::2], strict=True):
        trace = snippet.rpartition("Traceback (most recent call last):")[2]
        found = list(_FRAME.finditer(trace))[::-1]
        if found and (raised := _RAISED.search(trace, found[0].end())):
            frames = tuple(Frame(each[1], int(each[2]), each[3], each[4]) for each in found)
            failure = Failure(raised[1], raised[2] or "", frames, fatal=True)
            failures.update({int(rank): failure for rank in re.findall(r"\d{1,7}", ranks)})
    return failures


def amend(ranks: Mapping[int, Process], processes: Collection[Process]) -> None:
    """Once the driver has failed, gives the dead workers the endings that their own code had."""
    workers = {
        number: process
        for number, process in ranks.items()
        if process.died_at is not None and process.exit_code in _ENDED_BY_RAY
        if process.beat and process.beat.ended_s is None
        if any(_IN_WORKER.search(frame.file) for frame in process.last_stack)
    }
    beats = (process.beat for process in processes if workers and process.beat)
    fatal = [beat.failure for beat in beats if beat.failure and beat.failure.fatal]
    in_training = next((failure for failure in fatal if _WORKER_FAILED.match(failure.type)), None)
    raised = parse(in_training.message) if in_training else {}
    for number, process in workers.items() if fatal else ():
        if process.beat and number in raised:
            process.beat = replace(process.beat, failure=raised[number], ended_s=0.0)
            process.exit_code = 1
        else:
            process.exit_code = None if in_training else 0
