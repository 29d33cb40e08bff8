"""A frame's variables are read as Python itself reads them, on each Python that is at hand."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from ddpwatch.observe.heartbeats import copy_probe

PYENV = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
PYTHONS = sorted({sys.executable, *map(str, PYENV.glob("versions/3.*/bin/python"))})
PROGRAM = """
import sys, weakref
if sys.version_info < (3, 8):
    sys.exit()
from _ddpwatch_probe.stacks import variables

class Thing:
    pass

def outer(shared, unshared=2, *rest, **named):
    def inner(own):
        mine = [shared for _ in range(2)]
        yield sys._getframe()
        late = 1
    deleted = later = 3
    del deleted
    lambda: later
    generator = inner(4)
    for frame in (sys._getframe(), next(generator)):
        found = variables.of(frame)
        assert {**found, "found": 0} == {**frame.f_locals, "found": 0}, found
        assert "shared" in found and "deleted" not in found and "late" not in found

def frees():
    thing = Thing()
    reference = weakref.ref(thing)
    assert variables.of(sys._getframe())["thing"] is thing
    del thing
    assert reference() is None

def fails(argument):
    raise ValueError

outer(1), frees()
try:
    fails(5)
except ValueError as error:
    ended = error.__traceback__.tb_next.tb_frame
assert variables.of(ended) == {"argument": 5}
ended.clear()
assert variables.of(ended) == {}
"""


@pytest.mark.parametrize("python", PYTHONS)
def test_they_equal_f_locals_and_none_is_kept_alive(python, tmp_path):
    copy_probe(tmp_path, bytecode=False)
    done = subprocess.run([python, "-c", PROGRAM], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
