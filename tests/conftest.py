import os
import re
import signal
import sys
import textwrap
from pathlib import Path

import pytest
from hypothesis import settings

from ddpwatch.settings import files
from tests.support.harness import DDPWATCH, Run, free_port, release_ports
from tests.support.nodes import Loopback, Namespaces
from tests.support.warm import WarmRun

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A shell starts a background job with these ignored, which every job under test would inherit.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)
for _number in (signal.SIGQUIT, signal.SIGHUP):
    signal.signal(_number, signal.SIG_DFL)

WEIGHT_ALARM = re.compile(rb'"event":"(replicas_diverged|weights_not_finite|steps_skipped)"')


class Launcher:
    """Starts commands in a scratch folder. A script is a Path, or its source."""

    def __init__(self, folder, runs=None):
        self.folder, self.runs = folder, [] if runs is None else runs

    def within(self, name):
        (self.folder / name).mkdir(exist_ok=True)
        return type(self)(self.folder / name, self.runs)

    def command(self, *words, env=None, **popen):
        self.runs.append(Run(self.folder, words, env, **popen))
        return self.runs[-1]

    def ddpwatch(self, *words, **options):
        return self.command(*DDPWATCH, *words, **options)

    def script(self, script, name="train.py"):
        source = script.read_text() if isinstance(script, Path) else textwrap.dedent(script)
        (self.folder / name).write_text(source)
        return self.folder / name

    def torchrun(self, script, *flags, ranks=2, **options):
        static = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        words = [f"--nproc-per-node={ranks}", *static, *flags, self.script(script)]
        return self.ddpwatch("torchrun", *words, **options)

    def warm(self, script, *flags, args=(), watched=True, **options):
        """Like `torchrun`, but the job is forked from a process that has imported torch."""
        words = [self.script(script).name, *args]
        self.runs.append(WarmRun(self.folder, words, flags if watched else None, **options))
        return self.runs[-1]

    def run(self, script, *flags, env=None, **options):
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), **(env or {})}
        words = [*flags, "run", "--", sys.executable, self.script(script)]
        return self.ddpwatch(*words, env=env, **options)


@pytest.fixture(autouse=True)
def _ports():
    yield
    release_ports()


@pytest.fixture(autouse=True)
def _own_settings_only():
    """No test takes the settings of whoever runs it. `Run` sees to the processes it starts."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("DDPWATCH_")]:
            patch.delenv(name)
        patch.setenv(files.VARIABLE, "off")
        patch.setattr(files, "_search", lambda environ: {})  # for a test's own `environ`
        yield


@pytest.fixture
def tmp_path(request, tmp_path_factory):
    """Shorter than pytest's: jobs keep Unix sockets here, whose paths have at most 107 bytes."""
    name = re.sub(r"\W", "_", request.node.name.removeprefix("test_"))
    return tmp_path_factory.mktemp(name[:15])


class ColdLauncher(Launcher):
    """Starts each job with the real launcher. A fork cannot use CUDA once its parent has."""

    def warm(self, script, *flags, watched=True, ranks=1, modules=(), **options):
        if watched:
            return self.torchrun(script, *flags, ranks=ranks, **options)
        words = [f"--nproc-per-node={ranks}", f"--master-port={free_port()}", self.script(script)]
        return self.command(sys.executable, "-m", "torch.distributed.run", *words, **options)


@pytest.fixture
def launch(tmp_path, request):
    launcher = (ColdLauncher if request.path.parent.name == "gpu" else Launcher)(tmp_path)
    yield launcher
    for run in launcher.runs:
        run.close()
    if not request.node.get_closest_marker("ruined"):
        logs = (path for path in tmp_path.rglob("events*.jsonl") if path.is_file())
        lines = (line for path in logs for line in path.read_bytes().splitlines())
        assert [line for line in lines if WEIGHT_ALARM.search(line)] == []


@pytest.fixture
def loopback(launch):
    return Loopback(launch)


@pytest.fixture
def namespaces(launch):
    network = Namespaces(launch)
    yield network
    network.close()


@pytest.fixture(params=["loopback", pytest.param("namespaces", marks=pytest.mark.slow)])
def cluster(request):
    return request.getfixturevalue(request.param)
