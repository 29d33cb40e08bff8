"""The loop: observe, diagnose, decide, act, report."""

from ddpwatch.watchdog.run import Watchdog

__all__ = ["Watchdog"]
