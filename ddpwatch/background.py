"""Calls that may block for good, as on a dead mount, made beside the loop."""

import threading
from collections.abc import Callable


def run_with_deadline(action: Callable[[], object], limit_s: float) -> None:
    """Waits `limit_s` at most. An action that is late goes on, so it should store as it goes."""
    thread = threading.Thread(target=action, daemon=True)
    thread.start()
    thread.join(limit_s)
