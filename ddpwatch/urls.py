"""The URLs of collectors and webhooks. Any part but the host may be a credential."""

import base64
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, quote, unquote, unquote_to_bytes, urlsplit

# Schemes, with their default ports.
COLLECTORS = {
    "tcp": None,
    "syslog+tcp": 514,
    "syslog+udp": 514,
    "otlp+http": 4318,
    "otlp+https": 443,
}
WEBHOOKS = {"https": 443, "http": 80}

_HOST = re.compile(r"(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?|[\da-f:.]*:[\da-f:.]*(?:%[\w.-]+)?", re.ASCII)
_RANDOM = re.compile(r"(?=.*\d).{12,}|.{24,}")  # too unlike a word to be in a message by chance


@dataclass(frozen=True, slots=True)
class Url:
    scheme: str
    host: str
    port: int
    userinfo: str = field(repr=False)
    path: str = field(repr=False)
    query: str = field(repr=False)

    def __str__(self) -> str:
        """Returns the part that is safe to show."""
        return f"{self.scheme}://{self._bracketed}:{self.port}"

    @property
    def _bracketed(self) -> str:
        return f"[{self.host}]" if ":" in self.host else self.host

    def endpoint(self, default_path: str = "/") -> str:
        """Returns the URL for an HTTP client, which gets the user and password in `headers`."""
        scheme = self.scheme.rpartition("+")[2]
        port = "" if self.port == WEBHOOKS[scheme] else f":{self.port}"
        target = self.path if self.path.strip("/") else default_path
        target += f"?{self.query}" if self.query else ""
        return f"{scheme}://{self._bracketed}{port}" + quote(target, safe="%/?:@!$&'()*+,;=")

    @property
    def headers(self) -> dict[str, str]:
        if not self.userinfo:
            return {}
        pair = unquote_to_bytes(self.userinfo if ":" in self.userinfo else f"{self.userinfo}:")
        return {"Authorization": f"Basic {base64.b64encode(pair).decode()}"}

    @property
    def secrets(self) -> set[str]:
        user, _, password = self.userinfo.partition(":")
        pieces = [user, self.path, *self.path.split("/"), *(v for _, v in parse_qsl(self.query))]
        found = {self.userinfo, password, self.query, *filter(_RANDOM.fullmatch, pieces)}
        return (found | set(map(unquote, found))) - {""}


def parse(text: str, schemes: Mapping[str, int | None]) -> Url:
    """Raises a ValueError that never quotes the URL, since any part of a bad one may be secret."""
    scheme = text.partition("://")[0].lower()
    if "://" not in text or scheme not in schemes:
        *others, last = (f"{name}://" for name in schemes)
        raise ValueError(f"the URL must start with {', '.join(others)} or {last}")
    if " " in text or not text.isprintable():
        raise ValueError("the URL has a space or a control character; percent-encode it")
    try:
        parts = urlsplit(text)
        host = (parts.hostname or "").encode("idna").decode()
    except ValueError:
        host = ""
    if not _HOST.fullmatch(host):
        raise ValueError(f"the URL has no valid host; write {scheme}://HOST:PORT")
    try:
        port = schemes[scheme] if parts.port is None else parts.port
    except ValueError:
        port = None
    if not port:
        raise ValueError(
            f"the URL needs a port from 1 to 65535; write {scheme}://HOST:PORT, and percent-encode"
            " any / ? or # in a password"
        )
    return Url(scheme, host, port, parts.netloc.rpartition("@")[0], parts.path, parts.query)
