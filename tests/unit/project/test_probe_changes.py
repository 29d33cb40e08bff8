"""The table of what the probe changes is complete, and the manual prints it."""

import re

from ddpwatch.probe import changes
from tests.support.harness import ROOT

PROBE = ROOT / "ddpwatch/probe"
# What a file must do to change the process for good.
CHANGES_PROCESS = re.compile(
    r"start_new_thread\(|signal\.signal\(|sys\.settrace\((?!None)|faulthandler\.(enable|register)\("
    r"|filterwarnings\(|prctl\(|meta_path\.insert|gc\.disable\(|os\.environ\.setdefault"
)


def test_the_manual_has_every_row_and_no_other():
    page = (ROOT / "docs/probe.md").read_text().splitlines()
    rows = [line for line in page if line.startswith("| ") and line != "| Change | Why |"]
    assert rows == [f"| {change.what} | {change.why} |" for change in changes.CHANGES]


def test_each_row_installs_its_change_or_names_the_file_that_makes_it():
    assert all(change.install or (PROBE / change.file).is_file() for change in changes.CHANGES)


def test_every_file_that_changes_the_process_has_a_row():
    named = {change.file for change in changes.CHANGES} | {"torch_api.py"}  # it serves the rows
    sources = {str(path.relative_to(PROBE)): path.read_text() for path in PROBE.rglob("*.py")}
    changing = {name for name, source in sources.items() if CHANGES_PROCESS.search(source)}
    assert "probe.py" in changing and changing - named == set()
