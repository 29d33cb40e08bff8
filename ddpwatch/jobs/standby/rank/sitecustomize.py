"""Runs first in a rank under --warm-restart, then runs the probe's sitecustomize, which it hides.

A standby has a rank's own command line and waits here, before Python has opened the script. So
Python itself runs the script, and argv, __main__ and tracebacks are those of a cold start.
"""

import contextlib
import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
try:
    with contextlib.suppress(Exception):  # a rank that leaves no record gets no standby
        __import__("_ddpwatch_standby").start(_here)
finally:
    if os.environ.get("DDPWATCH_HELPER", "").startswith("standby"):
        os._exit(1)  # still a standby, so whatever went wrong, it must not run the script
sys.path.remove(_here)
del sys.modules["sitecustomize"]
__import__("sitecustomize")
