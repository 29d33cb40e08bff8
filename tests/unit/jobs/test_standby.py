"""When a warm start would differ from a cold one."""

import argparse
import os
import sys
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddpwatch.jobs.standby import pool
from ddpwatch.jobs.standby.rank import import_recorder, priority
from ddpwatch.jobs.standby.rank.preload import Preload

ENVIRONMENTS = st.dictionaries(st.sampled_from("ABCD"), st.sampled_from(["", "1", "2"]))
LIBRARY = """
import os
dict(os.environ.items()), os.environ.copy()
os.getenv("LIBRARY_READS"), "LIBRARY_TESTS" in os.environ
os.environ.setdefault("LIBRARY_SETS", "own")
os.write(2, b"a warning")
"""


def context(variables=(), path=(), pinned=False):
    return {"variables": dict(variables), "path": list(map(str, path)), "pinned": pinned}


@given(ENVIRONMENTS, ENVIRONMENTS)
def test_changes_lead_from_one_environment_to_the_other(before, after):
    changed = import_recorder.changes(before, after)
    assert {k: v for k, v in {**before, **changed}.items() if v is not None} == after
    assert all(before.get(name) != value for name, value in changed.items())


@pytest.mark.parametrize(
    ("stage", "name", "cold"),
    [
        ("torch", "OMP_NUM_THREADS", True),
        ("torch", "PYTORCH_CUDA_ALLOC_CONF", True),
        ("torch", "OBSERVED", True),
        ("torch", "TOKENIZERS_PARALLELISM", False),
        ("torch", "TORCHELASTIC_RESTART_COUNT", False),
        ("torch._dynamo", "OBSERVED", True),
        ("torch._dynamo", "CUDA_VISIBLE_DEVICES", False),
    ],
)
def test_only_a_variable_that_the_import_reads_is_in_the_way(stage, name, cold):
    reason = import_recorder.obstacle(stage, context({name: "1"}), {"OBSERVED"})
    assert name in reason if cold else reason is None


def test_cpus_chosen_before_torch_is_imported_are_in_the_way():
    assert "CPUs" in import_recorder.obstacle("torch", context(pinned=True))
    assert import_recorder.obstacle("torch._dynamo", context(pinned=True)) is None


@pytest.fixture
def preload(tmp_path, monkeypatch):
    """Of a small library that stands where torch does."""
    (tmp_path / "library.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(import_recorder, "STAGES", ("library",))
    yield Preload(["library"])
    del sys.modules["library"], os.environ["LIBRARY_SETS"]


def test_what_an_import_reads_sets_and_prints_is_observed(preload):
    stage = preload.stages["library"]
    assert {"LIBRARY_READS", "LIBRARY_TESTS", "LIBRARY_SETS"} <= stage.read
    assert "PATH" not in stage.read
    assert stage.variables == {"LIBRARY_SETS": "own"}
    assert stage.output == {1: b"", 2: b"a warning"}
    assert preload.obstacle("library", context({"LIBRARY_SETS": "own"})) is None
    assert "LIBRARY_SETS" in preload.obstacle("library", context({"LIBRARY_SETS": "mine"}))


def test_a_module_of_the_scripts_that_hides_a_preloaded_one_is_in_the_way(preload, tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "job" / "library.py").touch()
    assert preload.obstacle("library", context(path=[tmp_path, tmp_path / "job"])) is None
    assert "job/library.py" in preload.obstacle(
        "library", context(path=[tmp_path / "job", tmp_path])
    )


def test_a_preloaded_file_that_has_changed_is_in_the_way(preload, tmp_path):
    assert preload.stale() is None
    (tmp_path / "library.py").write_text("upgraded = True")
    assert "library.py has changed" in preload.stale()


@pytest.mark.parametrize(("passed_s", "rests"), [(0.1, []), (0.2, [0.2]), (0.5, [0])])
def test_a_standby_rests_only_if_it_had_to_share_its_core(monkeypatch, passed_s, rests):
    slept = []
    clock = SimpleNamespace(monotonic=lambda: 0, thread_time=lambda: 0, sleep=slept.append)
    monkeypatch.setattr(priority, "time", clock)
    throttle = priority.ImportThrottle()
    clock.monotonic, clock.thread_time = lambda: passed_s, lambda: 0.1
    assert throttle.find_spec("anything") is None
    assert slept == pytest.approx(rests)


@pytest.mark.parametrize(
    ("flags", "python", "said"),
    [
        ({"run_path": True}, sys.executable, "--run-path"),
        ({"no_python": True}, sys.executable, "--no-python"),
        ({"max_restarts": 0}, sys.executable, "--max-restarts"),
        ({}, "wrapper.sh", "PYTHON_EXEC"),
        ({}, sys.executable, None),
    ],
)
def test_jobs_that_can_have_no_standbys(monkeypatch, flags, python, said):
    monkeypatch.setenv("PYTHON_EXEC", python)
    usual = {"run_path": False, "no_python": False, "max_restarts": 1}
    reason = pool.unusable(argparse.Namespace(**usual | flags))
    assert said in reason if said else reason is None
