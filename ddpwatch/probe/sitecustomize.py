"""Starts ddpwatch's probe, then runs the sitecustomize that this one hides.

Every Python that inherits PYTHONPATH runs this file, so it must parse on 2.7 too.
"""

import os
import sys


def _start():
    # type: () -> None
    here = os.path.dirname(os.path.abspath(__file__))
    try:
        # tuple() keeps linters from dropping this check: older Pythons do run this file.
        if tuple(sys.version_info) >= (3, 8) and "_ddpwatch_probe" not in sys.modules:
            # This raises in a subinterpreter, which would abort if it ended beside our thread.
            signals = __import__("_signal")
            signals.set_wakeup_fd(signals.set_wakeup_fd(-1))
            __import__("_ddpwatch_probe").start(os.path.join(here, "beats"))
    except Exception:
        pass  # The watchdog says so when a rank never reports.
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    ours = sys.modules.pop("sitecustomize", None)
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        if ours is not None:
            sys.modules.setdefault("sitecustomize", ours)


_start()
