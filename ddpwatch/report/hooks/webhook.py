"""--notify: posts verdicts, alarms and what came of them."""

import json
import re
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from pathlib import Path

from ddpwatch import __version__, urls
from ddpwatch.background import call_with_deadline
from ddpwatch.model import AlarmEvent, Incident
from ddpwatch.report.events.sink import Refused, http_error, reason
from ddpwatch.report.hooks.notices import Notice, Notices
from ddpwatch.report.hooks.payload import is_teams, payload
from ddpwatch.report.status.schema import RunStatus

RETRY_DELAYS_S = (0.5, 2.0)


class _NoRedirect(urllib.request.HTTPRedirectHandler):
    """A redirect would turn the POST into a GET, and hand the password to another host."""

    def redirect_request(self, *_: object) -> None:
        return None


class _TooMany(OSError):
    """The server has said how long to wait."""

    def __init__(self, wait_s: float) -> None:
        super().__init__(0, "HTTP 429")
        self.wait_s = wait_s


class Webhook:
    """One thread calls it. Its methods block, and return what went wrong, if anything."""

    flag = "--notify"
    limit_s = 10.0

    def __init__(self, url: str, status: Callable[[], RunStatus], *, sidecar: bool) -> None:
        self._url = urls.parse(url, urls.WEBHOOKS)
        self._status = status
        self._notices = Notices(sidecar=sidecar)

    def run(self, folder: Path, incident: Incident) -> str | None:
        status = self._status()
        return self._send(self._notices.of_verdict(time.monotonic(), status, folder, incident))

    def alarm(self, alarm: AlarmEvent) -> str | None:
        return self._send(self._notices.of_alarm(time.monotonic(), alarm))

    def note_kept(self, step: int) -> str | None:
        """The post that tells how the run has ended will name this step."""
        self._notices.note_kept(step)
        return None

    def follow_up(self, *, exiting: bool = False) -> str | None:
        status = self._status()
        return self._send(self._notices.follow_up(time.monotonic(), status, exiting=exiting))

    def close(self) -> None:
        """No connection is kept."""

    def _send(self, notice: Notice | None) -> str | None:
        if notice is None:
            return None
        body = json.dumps(payload(notice, self._status(), teams=is_teams(self._url))).encode()
        now = time.monotonic()
        # A socket's timeout bounds neither a name's look-up nor an answer that trickles in.
        failure = call_with_deadline(lambda: self._deliver(body, now), self.limit_s, "timed out")
        if failure:
            self._notices.undelivered(notice)
            return f"{self._url} ({failure})"
        return None

    def _deliver(self, body: bytes, began: float) -> str:
        """Says why it failed, or nothing."""
        delays_s = list(RETRY_DELAYS_S)
        while True:
            try:
                self._post(body)
                return ""
            except Exception as error:
                if isinstance(error, _TooMany) and delays_s:
                    delays_s[0] = max(delays_s[0], error.wait_s)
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
            wait_s = error.headers.get("Retry-After", "")
            if error.code == 429 and re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", wait_s):
                raise _TooMany(float(wait_s)) from None
            raise http_error(error.code) from None
