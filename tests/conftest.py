import itertools
import os
import re
import signal
import sys
import uuid

import pytest
from hypothesis import settings

from ddpwatch.probe.system import cgroups
from ddpwatch.settings import files
from tests.support import fork_server, forks
from tests.support.harness import DDPWATCH, release_ports, wait_for
from tests.support.launcher import Launcher
from tests.support.nodes import Loopback, Namespaces

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
fork_server.home()  # before the workers start, so that they share the servers

# A shell starts a background job with these ignored, which every job under test would inherit.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)
for _number in (signal.SIGQUIT, signal.SIGHUP):
    signal.signal(_number, signal.SIG_DFL)

WEIGHT_ALARM = re.compile(rb'"event":"(replicas_diverged|weights_not_finite|steps_skipped)"')


def pytest_collection_modifyitems(config, items):
    """xdist gives each worker one stretch of the tests, which then begins with its longest."""
    workers = getattr(config, "workerinput", {}).get("workercount", 1)
    early = [item for item in items if item.get_closest_marker("starts_early")]
    others = iter([item for item in items if item not in early])
    left = len(items)
    items.clear()
    for number in range(workers):
        size = left // (workers - number)
        first = early[number::workers]
        items += [*first, *itertools.islice(others, max(0, size - len(first)))]
        left -= size
    items += others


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


@pytest.fixture
def launch(tmp_path, request, monkeypatch):
    if request.node.get_closest_marker("page_process"):
        monkeypatch.setenv(forks.PAGE_PROCESS, "1")
    # A fork can't use CUDA once its parent has.
    is_cold = request.node.get_closest_marker("cold") or request.path.parent.name == "gpu"
    launcher = Launcher(tmp_path, bool(is_cold))
    yield launcher
    for run in launcher.runs:
        run.close()
    if not request.node.get_closest_marker("ruined"):
        logs = (path for path in tmp_path.rglob("events*.jsonl") if path.is_file())
        lines = (line for path in logs for line in path.read_bytes().splitlines())
        assert [line for line in lines if WEIGHT_ALARM.search(line)] == []


@pytest.fixture
def limited_cgroup(launch):
    """Makes a cgroup without a limit, inside one that has a limit. Returns its `cgroup.procs`."""
    parents = cgroups.folders(os.getpid(), "memory")[:1]
    if not any((parent / "memory.limit_in_bytes").exists() for parent in parents):
        pytest.skip("needs the memory controller of cgroup v1")
    made = []

    def make(megabytes):
        outer = parents[0] / f"ddpwatch-{uuid.uuid4().hex[:8]}"
        try:
            (outer / "task").mkdir(parents=True)
        except OSError as error:
            pytest.skip(f"can't make a cgroup: {error}")
        made.extend([outer / "task", outer])
        (outer / "memory.limit_in_bytes").write_text(str(megabytes << 20))
        return outer / "task/cgroup.procs"

    yield make
    for run in launch.runs:
        run.close()
    for folder in made:
        wait_for(lambda folder=folder: not (folder / "cgroup.procs").read_text())
        folder.rmdir()


@pytest.fixture
def in_cgroup(launch, limited_cgroup):
    """Starts a job in a new limited cgroup, which it shares with the script `beside`, if any."""

    def start(name, script, megabytes, beside=""):
        launcher = launch.within(name)
        enter = ["sh", "-c", f'echo $$ > {limited_cgroup(megabytes)} && exec "$@"', "sh"]
        if beside:
            launcher.command(*enter, sys.executable, launcher.script(beside, "other.py"))
        return launcher.command(
            *enter, *DDPWATCH, "run", "--", sys.executable, launcher.script(script)
        )

    return start


@pytest.fixture
def loopback(launch):
    return Loopback(launch)


@pytest.fixture
def namespaces(launch):
    network = Namespaces(launch)
    yield network
    network.close()


@pytest.fixture(params=["loopback", "namespaces"])
def cluster(request):
    return request.getfixturevalue(request.param)
