"""--notify: a verdict or an alarm as JSON that Slack's incoming webhooks accept."""

import json
import time
import urllib.error
import urllib.request
from pathlib import Path

from ddpwatch import __version__, text, urls
from ddpwatch.background import call_with_deadline
from ddpwatch.model import Action, AlarmEvent, Incident, RunIdentity
from ddpwatch.report import console
from ddpwatch.report.events.sink import Refused, http_error, reason

RETRY_DELAYS_S = (0.5, 2.0)
REPEAT_AFTER_S = 3600.0
MAX_RANKS = 256
# Slack reads mentions and links only between < and >.
_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def payload(folder: Path, incident: Incident) -> dict[str, object]:
    """Text that comes from the job appears only in `text`, escaped and inside a code block."""
    verdict = incident.verdict
    shown = console.incident_lines(incident, f"{incident.node}:{folder}/")
    lines = [text.shorten(text.conceal(line), 400) for line in shown]
    block = "\n".join(lines).replace("```", "'''")
    title = f"ddpwatch: {verdict.tier} in run {incident.run_id}, attempt {incident.attempt}"
    return {
        "text": f"{title}\n```\n{block}\n```".translate(_ESCAPES),
        "run_id": incident.run_id,
        "node": incident.node,
        "attempt": incident.attempt,
        "action": str(incident.action),
        "tier": str(verdict.tier),
        "cause": verdict.cause,
        "culprits": verdict.culprits[:MAX_RANKS],
        "suspects": verdict.suspects[:MAX_RANKS],
        "incident": text.unicode(str(folder)),
    }


def alarm_payload(alarm: AlarmEvent, run: RunIdentity) -> dict[str, object]:
    block = text.printable(text.redact(alarm.message)).replace("```", "'''")
    title = f"ddpwatch: {alarm.name} in run {run.run_id}, attempt {run.attempt}"
    return {
        "text": f"{title}\n```\n{block}\n```".translate(_ESCAPES),
        "run_id": run.run_id,
        "node": run.node,
        "attempt": run.attempt,
        "alarm": str(alarm.name),
    }


class _NoRedirect(urllib.request.HTTPRedirectHandler):
    """A redirect would turn the POST into a GET, and hand the password to another host."""

    def redirect_request(self, *_: object) -> None:
        return None


class Webhook:
    flag = "--notify"
    limit_s = 10.0

    def __init__(self, url: str) -> None:
        self._url = urls.parse(url, urls.WEBHOOKS)
        self._sent_at: dict[object, float] = {}

    def run(self, folder: Path, incident: Incident) -> str | None:
        # A healthy job may stall at every checkpoint, so a repeated report is not sent.
        verdict, now = incident.verdict, time.monotonic()
        signature = verdict.tier, verdict.cause, verdict.culprits, incident.outcome
        self._sent_at = {key: at for key, at in self._sent_at.items() if now - at < REPEAT_AFTER_S}
        if incident.leader or (incident.action is Action.REPORT and signature in self._sent_at):
            return None
        return self._send(payload(folder, incident), signature)

    def alarm(self, alarm: AlarmEvent, run: RunIdentity) -> str | None:
        if time.monotonic() - self._sent_at.get(alarm.name, -REPEAT_AFTER_S) < REPEAT_AFTER_S:
            return None
        return self._send(alarm_payload(alarm, run), alarm.name)

    def _send(self, content: dict[str, object], signature: object) -> str | None:
        body, now = json.dumps(content).encode(), time.monotonic()
        # A socket's timeout bounds neither a name's look-up nor an answer that trickles in.
        failure = call_with_deadline(lambda: self._deliver(body, now), self.limit_s, "timed out")
        if failure:
            return f"{self._url} ({failure})"
        self._sent_at[signature] = now
        return None

    def close(self) -> None:
        """No connection is kept."""

    def _deliver(self, body: bytes, began: float) -> str:
        """Why it failed, or nothing."""
        delays_s = list(RETRY_DELAYS_S)
        while True:
            try:
                self._post(body)
                return ""
            except Exception as error:
                late = not delays_s or time.monotonic() + delays_s[0] > began + self.limit_s
                if late or isinstance(error, Refused):
                    return reason(error)
                time.sleep(delays_s.pop(0))

    def _post(self, body: bytes) -> None:
        headers = {"Content-Type": "application/json", "User-Agent": f"ddpwatch/{__version__}"}
        request = urllib.request.Request(self._url.endpoint(), body, headers | self._url.headers)
        try:
            urllib.request.build_opener(_NoRedirect).open(request, timeout=self.limit_s).close()
        except urllib.error.HTTPError as error:
            error.close()
            raise http_error(error.code) from None
