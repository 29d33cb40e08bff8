"""A notice as JSON that the webhooks of Slack, Discord and Teams accept."""

from collections.abc import Iterator

from ddpwatch import masking, text
from ddpwatch.report import console
from ddpwatch.report.hooks.notices import Notice, Sequel
from ddpwatch.report.status import history, summary
from ddpwatch.report.status.endings import launch_failure
from ddpwatch.report.status.schema import RunStatus
from ddpwatch.urls import Url

MAX_RANKS = 256
DISCORD_LENGTH = 2000  # in UTF-16 code units
# Slack reads mentions and links only between < and >.
_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def _news(notice: Notice, status: RunStatus) -> str:
    code = "" if status.exit_code is None else f" with exit code {status.exit_code}"
    saved = "" if notice.saved_step is None else f"; step {notice.saved_step} is saved"
    match notice:
        case Notice(sequel=Sequel.RECOVERED):
            return "recovered, and is training again"
        case Notice(sequel=Sequel.FINISHED):
            # An attempt that exits without a step has recovered nothing.
            steps = [attempt.steps for attempt in status.attempts]
            trained = not any(steps) or steps[-1]
            is_recovery = status.last_verdict and not status.exit_code and trained
            recovered = "recovered and " if is_recovery else ""
            alarms = f", but had {text.count(len(status.alarms), 'alarm')}" if status.alarms else ""
            return f"{recovered}finished{code}{alarms}"
        case Notice(sequel=Sequel.STOPPED):
            return f"stopped by a signal{code}{saved}"
        case Notice(sequel=Sequel.GAVE_UP):
            return f"gave up{code}{saved}"
    if notice.incident:
        return str(notice.incident.verdict.tier)
    return str(notice.alarm.name) if notice.alarm else ""


def _details(notice: Notice, status: RunStatus) -> Iterator[str]:
    if incident := notice.incident:
        lines = console.incident_lines(incident, f"{incident.node}:{notice.folder}/")
        yield from (text.shorten(masking.conceal(line), 400) for line in lines)
    elif notice.alarm:
        yield from console.alarm_lines(notice.alarm.name, notice.alarm.message)
    elif status.last_verdict:
        yield f"last verdict: {history.describe(status.last_verdict)}"
    if notice.sequel:
        yield from filter(None, [launch_failure(status)])
        yield from (f"alarm: {alarm.event}" for alarm in status.alarms)
        yield f"{text.count(status.attempt + 1, 'attempt')}; {summary.time_spent(status.totals)}"
    if notice.untold:
        yield f"not posted: {text.count(notice.untold, 'more verdict')}; see `ddpwatch explain`"
    rows = [*status.job.rows(), ("node", status.node)]
    yield ""
    yield from console.aligned([(label, text.shorten(value, 300)) for label, value in rows])


def _for_discord(title: str, block: str) -> dict[str, object]:
    room = DISCORD_LENGTH - len(_fenced(title, "").encode("utf-16-le")) // 2
    block = block.encode("utf-16-le")[: 2 * room].decode("utf-16-le", "ignore")
    return {"content": _fenced(title, block), "allowed_mentions": {"parse": []}}


def _for_teams(title: str, block: str) -> dict[str, object]:
    """Its workflows post only Adaptive Cards. A TextRun, unlike a TextBlock, is not Markdown."""
    runs = [{"type": "TextRun", "text": title.replace("`", ""), "weight": "Bolder"}]
    runs += [
        {"type": "TextRun", "text": line, "fontType": "Monospace"}
        for line in filter(None, block.splitlines())
    ]
    body = [{"type": "RichTextBlock", "spacing": "None", "inlines": [run]} for run in runs]
    card = {"type": "AdaptiveCard", "version": "1.2", "body": body}
    attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "content": card}
    return {"type": "message", "attachments": [attachment]}


def _fenced(title: str, block: str) -> str:
    return f"{title}\n```\n{block}\n```"


def is_teams(url: Url) -> bool:
    """Slack would take a card for one of its own attachments, so only Teams gets one."""
    is_workflow = "/workflows/" in url.path and "/triggers/" in url.path
    return is_workflow or url.host.endswith(".webhook.office.com")


def payload(notice: Notice, status: RunStatus, *, teams: bool = False) -> dict[str, object]:
    """In `text`, what comes from the job is escaped, and stands between backticks."""
    job = status.job
    incident = notice.incident
    attempt = incident.attempt if incident else status.attempt
    name = text.printable(text.shorten(job.title or job.command_line or "the job", 80))
    title = "ddpwatch: `{}`: {}".format(name.replace("`", "'"), _news(notice, status))
    title += f" (run {status.run_id}, attempt {attempt})"
    block = "\n".join(map(text.printable, _details(notice, status))).replace("```", "'''")
    return {
        "text": _fenced(title, block).translate(_ESCAPES),
        **(_for_teams if teams else _for_discord)(title, block),
        "run_id": status.run_id,
        "node": status.node,
        "attempt": attempt,
        "name": job.name,
        "user": job.user,
        "command": job.command,
        "job_id": job.job_id,
        "job_name": job.job_name,
        "action": incident and incident.action,
        "tier": incident and incident.verdict.tier,
        "cause": incident and incident.verdict.cause,
        "culprits": incident.verdict.culprits[:MAX_RANKS] if incident else (),
        "suspects": incident.verdict.suspects[:MAX_RANKS] if incident else (),
        "incident": notice.folder and text.unicode(str(notice.folder)),
        "alarm": notice.alarm and notice.alarm.name,
        "outcome": notice.sequel,
        "saved_step": notice.saved_step,
        "exit_code": status.exit_code if notice.sequel else None,
    }
