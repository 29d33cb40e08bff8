"""Settings as they may be shown or logged, with secrets masked."""

import contextlib
import shlex
from pathlib import Path

from ddpwatch import masking, text, urls
from ddpwatch.settings.durations import format_duration
from ddpwatch.settings.options import BY_KEY, Option
from ddpwatch.settings.values import Settings


def _url(given: str) -> str:
    url = urls.parse(given, urls.COLLECTORS | urls.WEBHOOKS)
    hidden = url.userinfo or url.path.strip("/") or url.query
    return f"{url}/{masking.MASK}" if hidden else str(url)


def _words(words: list[str]) -> str:
    masked = masking.redact_command(words)
    return " ".join(word if masking.MASK in word else shlex.quote(word) for word in masked)


def masked(option: Option, settings: Settings) -> object:
    """Prepares a value for JSON, where a duration is in seconds and an unset option is None."""
    value = getattr(settings, option.field)
    if value is None or value == ():
        return None
    match option.key:
        case "token":
            return masking.MASK
        case "notify":
            return _url(value)
        case "log_to":
            return [_url(url) for url in value]
        case "on_incident":
            program, *arguments = shlex.split(value)
            return _words([program, masking.MASK] if arguments else [program])
        case "restart_args":
            return _words(list(value))
        case "metrics" | "store":
            return f"[{value[0]}]:{value[1]}" if ":" in value[0] else f"{value[0]}:{value[1]}"
    if isinstance(value, Path):
        with contextlib.suppress(OSError, ValueError):
            value = value.relative_to(Path.cwd())
    return masking.redact(text.unicode(str(value))) if isinstance(value, str | Path) else value


def as_text(value: object) -> str:
    """Returns a masked value, as one would type it."""
    match value:
        case None:
            return "-"
        case bool():
            return "on" if value else "off"
        case float():
            return format_duration(value)
        case list():
            return " ".join(value)
    return str(value)


def changed(settings: Settings) -> dict[str, object]:
    """Returns the masked values that differ from their defaults, by key."""
    return {
        key: masked(option, settings)
        for key, option in BY_KEY.items()
        if getattr(settings, option.field) != option.default
    }
