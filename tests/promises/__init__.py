"""What release 9e12ffd made public, as its docs list it, and a run that it stored.

Nothing here may be changed or removed. A later release adds a file of its own.
"""

import json
from pathlib import Path

HERE = Path(__file__).parent
PROMISED = json.loads((HERE / "9e12ffd.json").read_text())
STORED_RUN = HERE / "run-9e12ffd"

COMMANDS = (
    "run",
    "install-probe",
    "sidecar",
    "top",
    "status",
    "explain",
    "dump",
    "snooze",
    "doctor",
)
# Each with the values that it takes, and one that it refuses.
OPTIONS = {
    "--dir": (["runs"], "~nobody-at-all/runs"),
    "--on-hang": (["restart", "kill", "report"], "shrug"),
    "--hang-timeout": (["90", "90s", "5m", "1h30m", "1.5h"], "soon"),
    "--max-stall": (["90", "1h"], "soon"),
    "--on-overheat": (["warn", "kill"], "shrug"),
    "--log-format": (["auto", "console", "json"], "xml"),
    "--log-to": (
        [
            f"{s}://127.0.0.1:9"
            for s in ("tcp", "syslog+tcp", "syslog+udp", "otlp+http", "otlp+https")
        ],
        "ftp://127.0.0.1",
    ),
    "--notify": (["http://127.0.0.1:9/hook", "https://127.0.0.1/hook"], "hook"),
    "--on-incident": (["true"], "a | b"),
    "--metrics": (["127.0.0.1:9400", ":9400", "[::1]:9400"], "9400x"),
    "--warm-restart": (["1", "0", "true", "no"], "maybe"),
    "--store": (["127.0.0.1:29637"], "there"),
    "--max-restarts": (["0", "3"], "many"),
}


def field_names(value, prefix=""):
    """Every path into some JSON, such as `ranks[].pid`."""
    if isinstance(value, list):
        return {name for item in value for name in field_names(item, f"{prefix}[]")}
    if not isinstance(value, dict):
        return set()
    own = {f"{prefix}.{key}": item for key, item in value.items()}
    return set(own).union(*(field_names(item, name) for name, item in own.items()))
