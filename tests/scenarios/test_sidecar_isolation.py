"""The sidecar across what separates containers: users, Pythons, mounts and PID namespaces."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest

from tests.support.harness import DDPWATCH, ROOT, wait_for
from tests.support.jobs import blame, job, marked
from tests.support.pods import HANG, Pod, clean, finished, missing, torchless

OWN_PIDS = ["unshare", "--pid", "--kill-child", "--mount-proc"]
USER, OTHER_USER = 54321, 54322


def works(*words, **options):
    found = shutil.which(words[0])
    return found and not subprocess.run(words, capture_output=True, **options).returncode


def need_namespaces():
    if not works(*OWN_PIDS, "true"):
        pytest.skip("needs root, and util-linux's unshare")


def mounted(script):
    """Runs a command in a mount namespace of its own, after `script`."""
    return ["unshare", "--mount", "sh", "-ec", f'{script}; exec "$@"', "sh"]


def as_user(uid):
    ids = [f"--reuid={uid}", f"--regid={USER}", "--clear-groups"]
    return ["setpriv", *ids, "--no-new-privs", "--bounding-set=-all"]


def other_python(version):
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    for python in (*pyenv.glob(f"versions/{version}.*/bin/python"), f"python{version}"):
        if works(str(python), "-c", ""):
            return python
    return pytest.skip(f"needs Python {version}, on PATH or in pyenv")


@pytest.mark.parametrize("version", ["3.8", "3.13"])
def test_the_trainer_may_have_another_python(launch, version):
    python, pod = other_python(version), Pod(launch)
    sidecar = pod.sidecar("--hang-timeout=1")
    trainer = pod.lone(HANG, python)
    sidecar.await_event("job_started")
    trainer.type("\n")
    trainer.finish(-signal.SIGTERM)
    assert marked(sidecar.verdict)
    clean(sidecar)


def test_the_source_is_read_from_the_trainers_own_container(launch):
    need_namespaces()
    pod = Pod(launch)
    script, own = launch.script(torchless(HANG)), launch.folder / "own"
    own.mkdir()
    sidecar = pod.sidecar("--hang-timeout=1")
    hidden = mounted(f"mount -t tmpfs none {own}; cp {script} {own}")
    trainer = pod.trainer(*hidden, sys.executable, own / script.name)
    sidecar.await_event("job_started")
    trainer.type("\n")
    assert finished(sidecar) == 124
    (excerpt,) = sidecar.incidents()[-1]["excerpts"]
    assert any(line.endswith("# here") for line in excerpt["lines"])


@pytest.mark.parametrize("version", ["2.7", "3.7"])
def test_a_python_too_old_for_the_probe_runs_as_ever(launch, version):
    run = Pod(launch).trainer(other_python(version), "-c", "print(1)").finish(0)
    assert (run.stdout, run.stderr) == ("1\n", "")


def test_without_shared_pids_the_launchers_probe_acts_for_the_sidecar(launch):
    need_namespaces()
    body = """
        if RANK == 1:
            compute(4)
            say("computed")
            threading.Event().wait()  # here
        train(1)
    """
    pod = Pod(launch)
    # The sidecar's namespace has processes with the ranks' pids.
    crowd = ["sh", "-c", 'for n in $(seq 40); do sleep 999 & done; exec "$@"', "sh"]
    sidecar = pod.sidecar("--hang-timeout=2", under=[*OWN_PIDS, *crowd])
    trainer = pod.torchrun(job(body), under=OWN_PIDS)
    assert trainer.process.wait(180) in (1, 137)  # torchrun's own, if it sees its ranks go first
    assert "computed" in trainer.stdout
    assert finished(sidecar) == 124
    assert blame(sidecar.verdict)[::2] == ("silent", [1])
    assert marked(sidecar.verdict)
    assert missing(sidecar) == ["process_namespace"]
    assert "shareProcessNamespace" in sidecar.stderr
    sleepers = sidecar.processes(lambda process: process.name() == "sleep")
    assert [process.status() for process in sleepers] == ["sleeping"] * 40
    clean(sidecar)


def test_a_full_volume_neither_ends_the_trainer_nor_passes_for_a_crash(launch):
    need_namespaces()
    pod = Pod(launch)
    body = """
        train(999)
        filler = os.open("volume/filler", os.O_WRONLY | os.O_CREAT)
        for _ in range(40):  # each report that is replaced frees a little
            try:
                os.write(filler, bytes(1 << 20))
            except OSError:
                pass
            sys.modules["_ddpwatch_probe"].heartbeat()
            time.sleep(0.1)
    """
    install = shlex.join([*DDPWATCH, "install-probe", "volume"])
    small = mounted(f"mount -t tmpfs -o size=4m none volume; {install}")
    sidecar = pod.sidecar("--hang-timeout=1", under=small)
    inside = ["nsenter", f"--target={sidecar.process.pid}", "--mount", "--wd"]
    trainer = pod.lone(body, under=inside)
    sidecar.await_event("job_started")
    trainer.type("\n")
    trainer.finish(0)
    assert finished(sidecar) == 0
    assert not sidecar.incidents()
    assert "No space left" in sidecar.await_event("probe_error")["message"]


@pytest.fixture
def open_pod(launch):
    """A pod that other users can reach, and a Python that they can run ddpwatch with."""
    need_namespaces()
    path = f"{ROOT}:{sysconfig.get_path('purelib')}"
    pythons = (sys.executable, "/usr/bin/python{}.{}".format(*sys.version_info))
    check = ["-c", "import ddpwatch.commands.sidecar"]
    usable = [p for p in pythons if works(*as_user(USER), p, *check, env={"PYTHONPATH": path})]
    if not usable:
        pytest.skip("needs a Python and a checkout that other users can read")
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        volume = Path(folder, "volume")
        volume.mkdir()
        os.chown(volume, USER, USER)
        volume.chmod(0o770)
        pod = Pod(launch, folder)
        yield pod, usable[0], {"PYTHONPATH": path, "DDPWATCH_TERMINATION_LOG": ""}
        for run in launch.runs:
            run.close()


def test_it_works_as_the_trainers_user_on_a_read_only_root_with_mounts_of_its_own(open_pod):
    pod, python, env = open_pod
    for name in ("ours", "theirs"):
        (pod.folder / name).touch()
        (pod.folder / name).chmod(0o666)
    (pod.folder / "data").mkdir()

    def dev(log):
        return (
            "mount -t tmpfs none /dev; mknod -m 666 /dev/null c 1 3; touch /dev/termination-log;"
            f" mount --bind {log} /dev/termination-log"
        )

    read_only = mounted(f"{dev('ours')}; mount --bind volume volume; mount -o remount,bind,ro /")
    words = [python, "-m", "ddpwatch", "--max-stall=2", "sidecar", pod.volume]
    sidecar = pod.command(*read_only, *as_user(USER), *words, env=env)
    body = """
        train(999)
        with open("data/checkpoint", "wb", buffering=0) as file:
            while not os.path.exists("verdict"):
                file.write(bytes(1 << 18))
                time.sleep(0.05)
        print("saved", flush=True)
        time.sleep(999)
    """
    private = mounted(f"{dev('theirs')}; mount -t tmpfs none data")
    trainer = pod.lone(body, python, under=[*private, *as_user(USER)])
    sidecar.await_event("job_started")
    trainer.type("\n")
    assert sidecar.await_event("awaiting_write")["message"].count("data/checkpoint")
    (pod.folder / "verdict").touch()
    trainer.finish(-signal.SIGTERM)
    assert "saved" in trainer.stdout
    assert finished(sidecar) == 124
    assert sidecar.incident_paths()[0].is_relative_to(pod.volume)
    for name in ("ours", "theirs"):
        assert (pod.folder / name).read_text().startswith("ddpwatch: working: rank 0")
    assert not set(missing(sidecar)) - {"ptrace"}
    clean(sidecar)


def test_as_another_user_it_says_so_and_the_probe_ends_the_trainer(open_pod):
    pod, python, env = open_pod
    words = [python, "-m", "ddpwatch", "--hang-timeout=1", "sidecar", pod.volume]
    sidecar = pod.command(*as_user(OTHER_USER), *words, env=env)
    trainer = pod.lone(HANG, python, under=as_user(USER))
    wait_for(lambda: missing(sidecar) == ["user"])
    trainer.type("\n")
    trainer.finish(137)
    assert marked(sidecar.verdict)


def test_without_ptrace_or_nvml_it_says_so_and_still_has_the_stack(open_pod):
    pod, python, env = open_pod
    words = [python, "-m", "ddpwatch", "--hang-timeout=1", "sidecar", pod.volume]
    sidecar = pod.command(*as_user(USER), *words, env=env)
    undumpable = "import ctypes; ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)\n"
    cuda = "sys.modules.setdefault('torch.cuda', type(sys)('cuda'))._initialized = True\n"
    trainer = pod.lone(undumpable + cuda + HANG, python, under=as_user(USER))
    wait_for(lambda: "ptrace" in missing(sidecar))
    if sidecar.events("gpu_unavailable"):
        wait_for(lambda: "gpu" in missing(sidecar))
    trainer.type("\n")
    trainer.finish(-signal.SIGTERM)
    assert marked(sidecar.verdict)
