"""Which frame of a stack is shown as the user's line."""

import pytest

from ddpwatch.diagnose.evidence.phases import users_frame
from ddpwatch.model import Frame

SCRIPT = Frame("/job/train.py", 7, "main")
INSTALLED = Frame("/venv/site-packages/my_model/train.py", 7, "main")
TYPED = Frame("<string>", 4, "step")
GENERATED = Frame("<string>", 3, "__init__")
DASH_C = Frame("<string>", 1, "<module>")
SPAWN = Frame("/usr/lib/python3.11/multiprocessing/spawn.py", 122, "spawn_main")


@pytest.mark.parametrize(
    ("frames", "expected"),
    [
        ((GENERATED, SCRIPT), SCRIPT),
        ((GENERATED, INSTALLED), INSTALLED),
        ((GENERATED, TYPED, DASH_C), TYPED),
        ((INSTALLED, DASH_C), DASH_C),
        ((INSTALLED, SPAWN, DASH_C), INSTALLED),
        ((GENERATED,), GENERATED),
    ],
)
def test_code_from_a_string_is_the_users_unless_python_wrote_it(frames, expected):
    assert users_frame(frames) is expected
