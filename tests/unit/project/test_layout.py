"""What keeps the source readable."""

import re
from collections import Counter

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
    assert "watchdog/monitor.py" in named
    assert [name for name in named if not any(f.endswith(f"/{name}") for f in files)] == []
