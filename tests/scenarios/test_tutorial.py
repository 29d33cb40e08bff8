"""Follows docs/tutorial.md on a terminal: its commands, its edits, and the output that it quotes.

An `sh` block is run, and a `text` block after it holds lines of its output. A `diff` block is
applied to the script, and a `toml` block is saved as ddpwatch.toml.
"""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from tests.support.harness import ROOT, wait_for

# A run's id and every duration differ from run to run.
VARIES = re.compile(r"\d{8}-\d{6}-\w{4}|\b[\d.]+ (?:ms|s|min)\b")
ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def plain(text):
    return " ".join(VARIES.sub("*", ESCAPES.sub("", text)).split())


def missing(quoted, output):
    """The quoted lines that are not lines of the output. `…` stands for any text."""
    lines = [plain(line) for line in output.splitlines()]
    wanted = [plain(line) for line in quoted.splitlines()]
    patterns = {line: ".*".join(map(re.escape, line.split("…"))) for line in wanted}
    return [q for q, p in patterns.items() if not any(re.fullmatch(p, line) for line in lines)]


def edit(script, diff):
    lines = diff.splitlines(keepends=True)
    old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
    assert script.read_text().count(old) == 1
    script.write_text(script.read_text().replace(old, new))


def type_in(launch, commands, quoted):
    """Output that ends in `^C` is of a command that must be interrupted."""
    variables = {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "SHELL": "/bin/bash",
        "TERM": "xterm",
        "HOME": launch.folder,
        "XDG_CONFIG_HOME": "",
        "DDPWATCH_CONFIG": "",
    }
    terminal = ["script", "--quiet", "--return", "--command", f"stty cols 120\n{commands}"]
    run = launch.command(*terminal, "/dev/null", env=variables)
    if quoted.endswith("^C\n"):
        quoted = quoted.removesuffix("^C\n")
        wait_for(lambda: not missing(quoted, run.stdout) or run.process.poll() is not None)
        assert run.process.poll() is None, run.stdout
        run.type("\x03")
    code = run.process.wait(180)
    assert missing(quoted, run.stdout) == [], run.stdout
    return code


@pytest.mark.starts_early
def test_the_tutorial_is_true(launch):
    shutil.copytree(ROOT / "examples", launch.folder / "ddpwatch/examples")
    page = MarkdownIt().parse((ROOT / "docs/tutorial.md").read_text())
    blocks = [(token.info, token.content) for token in page if token.type == "fence"]
    codes = []
    for (kind, body), (next_kind, quoted) in zip(blocks, [*blocks[1:], ("", "")], strict=True):
        if kind == "sh":
            codes.append(type_in(launch, body, quoted if next_kind == "text" else ""))
        elif kind == "diff":
            edit(launch.folder / "train.py", body)
        elif kind == "toml":
            (launch.folder / "ddpwatch.toml").write_text(body)
        else:
            assert kind == "text"
    assert [code for code in codes if code] == [1, 124]  # Ctrl+C to torchrun, and the deadlock
