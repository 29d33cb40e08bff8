"""What keeps the source readable."""

import graphlib
import re
from collections import Counter

import pytest

from ddpwatch.observe.heartbeats import Heartbeat
from ddpwatch.probe.protocol import Report
from tests.support.harness import ROOT


def test_no_class_name_is_used_twice():
    source = "".join(path.read_text() for path in (ROOT / "ddpwatch").rglob("*.py"))
    names = Counter(re.findall(r"^class _?(\w+)", source, re.M))
    assert "Monitor" in names
    assert [name for name, count in names.items() if count > 1] == []


def test_every_source_file_that_the_guides_name_exists():
    files = [
        str(path) for folder in ("ddpwatch", "tests") for path in (ROOT / folder).rglob("*.py")
    ]
    guides = (ROOT / "docs/design.md").read_text() + (ROOT / "CONTRIBUTING.md").read_text()
    named = set(re.findall(r"`([\w/]+\.py)`", guides))
    assert "watchdog/tick.py" in named
    assert [name for name in named if not any(f.endswith(f"/{name}") for f in files)] == []


def test_no_folder_has_over_20_files():
    sizes = Counter(path.parent for path in (ROOT / "ddpwatch").rglob("*.py"))
    assert [folder for folder, count in sizes.items() if count > 20] == []


def test_the_probe_has_no_import_circle():
    """Imports that only mypy reads, and those inside functions, count too."""
    graph = pytest.importorskip("grimp").build_graph("ddpwatch", cache_dir=None)
    modules = graph.find_descendants("ddpwatch.probe")
    imports = {name: graph.find_modules_directly_imported_by(name) for name in modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 50


def test_a_probes_report_has_the_fields_that_the_watchdog_reads():
    assert Report.__annotations__.keys() == Heartbeat.__annotations__.keys()
