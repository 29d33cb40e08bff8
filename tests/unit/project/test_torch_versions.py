import os
import re
import sys
from types import SimpleNamespace

import pytest

from ddpwatch import cli
from ddpwatch.jobs.standby.rank import preload
from ddpwatch.jobs.torchrun.command_line import check_torch
from ddpwatch.model import UsageError
from tests.support.harness import ROOT
from tests.versions.run import chosen


@pytest.mark.parametrize("version", ["1.13.1", "2.3.1+cu121"])
def test_torchrun_on_too_old_a_torch_names_the_way_round(monkeypatch, version):
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(__version__=version))
    with pytest.raises(UsageError, match=f"is {re.escape(version)}; .*ddpwatch run -- torchrun"):
        cli.dispatch(["torchrun", "train.py"])


def test_later_and_unknown_versions_are_let_through():
    for version in ("2.4.0a0+f70bd71", "2.10.0", "3.0.0.dev20270101", "unknown"):
        assert check_torch(version) is None


def test_every_test_that_is_listed_for_other_versions_exists():
    assert set(chosen("2.7.1")) < set(chosen("2.10.0+cpu"))
    for entry in chosen("2.10.0"):
        path, _, name = entry.partition("[")[0].partition("::")
        assert (ROOT / path).exists()
        assert not name or f"def {name}(" in (ROOT / path).read_text()


def test_a_standby_holds_its_output_on_a_python_built_like_condas(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with preload._holding_output() as held:
        os.write(2, b"a warning")
    assert held == {1: b"", 2: b"a warning"}
