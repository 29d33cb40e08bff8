"""`make test-versions`: the core tests, in an environment made from the Python that runs this."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
# Not the pins of requirements-dev.txt, some of which exist for one Python only.
FOR_TESTS = ["hypothesis", "numpy", "pytest", "pytest-xdist", "PyYAML"]
_SAY_VERSIONS = "import platform, torch; print(torch.__version__, platform.python_version())"


def listed(name):
    lines = (HERE / name).read_text().splitlines()
    return [line for line in lines if line and not line.startswith("#")]


def chosen(torch):
    has_recorder = tuple(map(int, re.findall(r"\d+", torch)[:2])) >= (2, 8)
    return listed("any_torch.txt") + (listed("with_recorder.txt") if has_recorder else [])


def build(folder, torch, with_uv, more):
    python = folder / "bin" / "python"
    if not python.exists():
        venv.create(folder, system_site_packages=not torch, symlinks=True, with_pip=not with_uv)
    wanted = [
        *([f"torch=={torch}"] if torch else []),
        *FOR_TESTS,
        *more,
        "--editable",
        f"{ROOT}[otlp]",
    ]
    # uv writes no bytecode unless asked, and torch is then several times slower to import.
    uv = [sys.executable, "-m", "uv", "pip", "install", "--compile-bytecode", "--python", python]
    install = uv if with_uv else [python, "-m", "pip", "install"]
    if subprocess.run([*install, "--quiet", *wanted]).returncode:
        sys.exit(f"the install failed; see above whether that torch exists for {sys.executable}")
    return python


def run(folder, arguments):
    python = build(folder, arguments.torch, arguments.uv, arguments.more)
    if arguments.only_build:
        return 0
    found, of_python = subprocess.check_output([python, "-c", _SAY_VERSIONS], text=True).split()
    print(f"torch {found}, Python {of_python}, in {folder}", flush=True)
    path = f"{python.parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
    command = [
        python,
        "-m",
        "pytest",
        "-q",
        "--durations=5",
        f"-n{arguments.jobs}",
        "--dist=worksteal",
        *chosen(found),
    ]
    return subprocess.run(command, cwd=ROOT, env={**os.environ, "PATH": path}).returncode


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", help="a release; by default, the one that this Python has")
    parser.add_argument("--keep", help="a folder for the environment, which is then used again")
    parser.add_argument("--uv", action="store_true", help="install with this Python's uv")
    parser.add_argument("--with", dest="more", nargs="*", default=[], help="more packages")
    parser.add_argument("--only-build", action="store_true", help="run no test")
    parser.add_argument("--jobs", type=int, default=2, help="tests at a time")
    arguments = parser.parse_args()
    if not arguments.torch:
        base = getattr(sys, "_base_executable", sys.executable)
        if subprocess.run([base, "-c", "import torch"], capture_output=True).returncode:
            parser.error(f"{base} has no torch; name a release: make test-versions TORCH=2.8.0")
    if arguments.keep:
        return run(Path(arguments.keep).resolve(), arguments)
    with tempfile.TemporaryDirectory(prefix="ddpwatch-versions-") as folder:
        return run(Path(folder), arguments)


if __name__ == "__main__":
    sys.exit(main())
