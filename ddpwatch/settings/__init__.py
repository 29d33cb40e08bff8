"""Settings, from flags, DDPWATCH_* variables and ddpwatch.toml."""

from ddpwatch.settings.durations import parse_duration
from ddpwatch.settings.options import OPTIONS
from ddpwatch.settings.sources import load
from ddpwatch.settings.values import Address, Settings

__all__ = ["OPTIONS", "Address", "Settings", "load", "parse_duration"]
