"""`ddpwatch nodes [--json]`: the hosts and GPUs that have had faults, and what to do about them."""

import json
import re
import shlex
from argparse import Namespace
from collections.abc import Iterator, Sequence
from datetime import datetime, timezone

from ddpwatch import text
from ddpwatch.model import Exit, UsageError
from ddpwatch.report import console, node_records, run_finder
from ddpwatch.report.node_records import NodeRecord
from ddpwatch.settings import Settings

# Anyone who can write a run can choose its host's name, and an administrator runs these commands.
_HOST = re.compile(r"\w[\w.-]{0,252}", re.ASCII)


def _command(record: NodeRecord) -> str | None:
    if not record.avoid or not _HOST.fullmatch(record.host):
        return None
    if record.is_pod:
        return f"kubectl cordon {record.host}"
    reason = f"ddpwatch: {', '.join(sorted({event for _, event in record.faults}))}"
    name = record.host.partition(".")[0]
    return f"scontrol update NodeName={name} State=DRAIN Reason={shlex.quote(reason)}"


def _as_json(record: NodeRecord) -> dict[str, object]:
    faults = record.faults.most_common()
    return {
        "host": record.host,
        "faults": [{"part": part, "event": event, "count": n} for (part, event), n in faults],
        "last_fault": record.last_at.isoformat(timespec="seconds").replace("+00:00", "Z"),
        "message": record.last,
        "avoid": record.avoid,
        "command": _command(record),
    }


def _lines(records: Sequence[NodeRecord]) -> Iterator[str]:
    for record in records:
        yield f"{record.host}: {text.count(record.faults.total(), 'fault')}"
        for (part, event), number in record.faults.most_common():
            yield f"  {number} x {event}" + ("" if part == "node" else f" on {part}")
        moment = console.moment(record.last_at.isoformat())
        yield f"  the last, at {moment}: {text.shorten(record.last, 200)}"
        if command := _command(record):
            yield f"  an administrator can take it out of use with: {command}"
    avoided = [r.host.partition(".")[0] for r in records if _command(r) and not r.is_pod]
    if avoided:
        yield f"Until then, keep your jobs off them with: sbatch --exclude={','.join(avoided)}"
    if beyond := sum(record.grave > 0 and not record.avoid for record in records):
        yield (
            f"No command is given for {text.count(beyond, 'more host')}. When so many fail, look"
            " first at what they share, such as a driver or a switch."
        )


def main(arguments: Namespace, settings: Settings) -> int:
    runs, unreadable = run_finder.all_runs(settings.dir)
    if not runs and not arguments.json:
        found = run_finder.why_no_runs(settings.dir, unreadable)
        raise UsageError(f"no runs in {str(settings.dir)!r}: {found}")
    records = node_records.count(runs, datetime.now(timezone.utc))
    if arguments.json:
        print(json.dumps(list(map(_as_json, records))))
    elif records:
        print("\n".join(map(text.printable, _lines(records))))
    else:
        days = round(node_records.EXPIRY_S / 86400)
        print(f"no hardware fault in the last {days} days, in {text.count(len(runs), 'run')}")
    return Exit.SUCCESS
