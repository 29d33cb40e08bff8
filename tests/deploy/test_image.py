"""buildah builds the Dockerfile, and podman runs the sidecar Job's pod from it.

The first run makes a Debian base image and fetches wheels, and keeps both in ~/.cache.
"""

import contextlib
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import yaml

from tests.support import manifests
from tests.support.harness import ROOT, wait_for
from tests.support.sandbox import Sandbox, events_under, output_of, require

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ddpwatch-tests"
CONTAINERS_CONF = """\
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]
default_sysctls = []
log_driver = "k8s-file"
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
tmp_dir = "{folder}/podman"
"""
STORAGE_CONF = """\
[storage]
driver = "overlay"
graphroot = "{folder}/storage"
runroot = "{folder}/run"
"""
# A user's image: torch but no ddpwatch, and at a path that the sidecar's image does not have.
TRAINER = """\
FROM localhost/base
COPY --from=localhost/ddpwatch /opt/ddpwatch/lib /usr/local/lib
RUN cd /usr/local/lib/python3.11 && rm -rf dist-packages && ln -s site-packages dist-packages \\
    && rm -r site-packages/ddpwatch* && ! python3 -c "import ddpwatch" \\
    && printf '#!/usr/bin/python3\\nfrom torch.distributed.run import main\\nmain()\\n' \\
        >/usr/local/bin/torchrun && chmod +x /usr/local/bin/torchrun
COPY train.py /job/train.py
WORKDIR /job
"""
# /dev/shm outlives the container, as a checkpoint would.
SCRIPT = """\
import os
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
resumed = os.path.exists(f"/dev/shm/tried-{rank}")
open(f"/dev/shm/tried-{rank}", "w").close()
for step in range(20):
    if (rank, step, resumed) == (int(os.environ["FAULTY"]), 5, False):
        dist.barrier()  # here
    dist.all_reduce(torch.ones(8))
os.write(1, f"rank {rank} finished\\n".encode())
dist.destroy_process_group()
"""


def base_archive():
    archive = CACHE / "bookworm.tar"
    if not archive.exists():
        require("debootstrap")
        tree, draft = CACHE / "bookworm", archive.with_suffix(".draft")
        shutil.rmtree(tree, ignore_errors=True)
        CACHE.mkdir(parents=True, exist_ok=True)
        flags = ["--variant=minbase", "--include=python3,python3-venv"]
        mirror = os.environ.get("DEBIAN_MIRROR", "").split()
        output_of("debootstrap", *flags, "bookworm", tree, *mirror, timeout=1800)
        output_of("tar", "-C", tree, "-cf", draft, ".")
        shutil.rmtree(tree)
        draft.rename(archive)
    return archive


def wheels():
    """Fetched with this machine's pip settings, so that the build needs no network."""
    tomllib = pytest.importorskip("tomllib")
    file = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project, folder = file["project"], CACHE / "wheels"
    wanted = [*project["dependencies"], *project["optional-dependencies"]["otlp"]]
    version = (ROOT / "Dockerfile").read_text().partition("ARG TORCH_VERSION=")[2].split()[0]
    fetch = [sys.executable, "-m", "pip", "download", "--quiet", f"--dest={folder}"]
    fetch += ["--python-version=3.11", "--only-binary=:all:"]
    output_of(*fetch, f"torch=={version}+cpu", *wanted, *file["build-system"]["requires"])
    return folder


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    require("buildah", "podman", "runc")
    folder = tmp_path_factory.mktemp("image")
    env = {"CONTAINERS_CONF": folder / "c.conf", "CONTAINERS_STORAGE_CONF": folder / "s.conf"}
    for path, text in zip(env.values(), (CONTAINERS_CONF, STORAGE_CONF), strict=True):
        path.write_text(text.format(folder=folder))
    (folder / "trainer").mkdir()
    (folder / "trainer/Containerfile").write_text(TRAINER)
    (folder / "trainer/train.py").write_text(SCRIPT)
    build = ["nice", "buildah", "bud", "--isolation=chroot", "--pull-never", "--format=docker"]
    arguments = ("BASE_IMAGE=localhost/base", "PIP_NO_INDEX=1", "PIP_FIND_LINKS=/wheels")
    with contextlib.closing(Sandbox(folder, env)) as box:
        box.name_hosts(dict.fromkeys(("train-0.train", "train-node-0-0.train"), "127.0.0.1"))
        box.run("podman", "import", base_archive(), "localhost/base")
        offline = [f"--volume={wheels()}:/wheels:ro", *(f"--build-arg={a}" for a in arguments)]
        box.run(*build, *offline, "--tag=localhost/ddpwatch", ROOT, timeout=1800)
        box.run(*build, "--tag=localhost/trainer", "trainer", timeout=1800)
        yield box
    shutil.rmtree(folder / "storage")  # gigabytes


def contained(host, *words):
    return host.run("podman", "run", "--rm", "--network=none", "--read-only", *words)


def test_the_image_is_non_root_and_has_a_cpu_torch_and_no_cuda(host):
    (image,) = json.loads(host.run("podman", "image", "inspect", "ddpwatch"))
    assert image["Config"]["User"] == "1000:1000"
    assert not [variable for variable in image["Config"]["Env"] if variable.startswith("PIP_")]
    assert "install-probe" in contained(host, "ddpwatch")
    assert contained(host, "--user=4321", "ddpwatch", "--version").startswith("ddpwatch ")
    files = contained(host, "--entrypoint=find", "ddpwatch", "/opt", "/usr", "-name", "*.so*")
    names = [Path(file).name for file in files.split()]
    assert "libtorch_cpu.so" in names
    assert not [n for n in names if n.startswith(("libcud", "libnccl", "libnv", "libtorch_cuda"))]


def pod_of(variant, index):
    pod = manifests.pod_of(variant, index)
    if variant == "kubeflow":  # a TrainJob and its controller would fill these in
        (node,), (plain,) = (p["spec"]["containers"] for p in (pod, pod_of("sidecar", index)))
        added = [entry for entry in plain["env"] if entry["name"].startswith(("JOB_NAME", "PET_"))]
        node.update({field: plain[field] for field in ("name", "command", "args")})
        node["env"] += added
    return pod


class Pod:
    """A pod of launch/kubernetes, changed only where podman is no kubelet or there is no GPU."""

    def __init__(
        self, host, folder, faulty, variant="sidecar", index=0, nodes=1, ranks=3, share=True
    ):
        self._host, self.name, self.folder = host, f"train-{index}", folder / str(index)
        pod = pod_of(variant, index)
        spec = pod["spec"]
        own = {"PET_NNODES": nodes, "DDPWATCH_METRICS": f"127.0.0.1:{9400 + index}"}
        added = {"PET_NPROC_PER_NODE": ranks, "FAULTY": faulty, "GLOO_SOCKET_IFNAME": "lo"}
        for name, container in manifests.containers(pod).items():
            found = {k: own.get(k, v) for k, v in manifests.variables(pod, name).items()}
            found.update(added if name == "trainer" else {})
            container["env"] = [{"name": k, "value": str(v)} for k, v in found.items()]
            container.update(image=f"localhost/{container['image']}", imagePullPolicy="Never")
            for field in ("resources", "ports", "livenessProbe", "restartPolicy"):
                container.pop(field, None)
            container["volumeMounts"].append({"name": name, "mountPath": "/dev/termination-log"})
            spec["volumes"].append({"name": name})
        for volume in spec["volumes"]:
            path = self.folder / volume["name"]
            self.folder.mkdir(exist_ok=True)
            path.mkdir() if volume.pop("emptyDir", None) is not None else path.touch()
            path.chmod(0o777)  # as a kubelet makes them
            volume["hostPath"] = {"path": str(path)}
        spec["containers"].insert(0, spec["initContainers"].pop())  # podman would await its end
        # No Job controller replaces a failed pod here, so podman restarts the trainer in place.
        spec.update(hostNetwork=True, shareProcessNamespace=share, restartPolicy="OnFailure")
        manifest = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": self.name}}
        (self.folder / "pod.yaml").write_text(yaml.safe_dump({**manifest, "spec": spec}))
        host.run("podman", "kube", "play", self.folder / "pod.yaml")

    def inspect(self, container):
        return json.loads(self._host.run("podman", "inspect", f"{self.name}-{container}"))[0]

    def logs(self, container):
        return self._host.run("sh", "-c", 'podman logs "$0" 2>&1', f"{self.name}-{container}")

    def events(self, name):
        return events_under(self.folder, name)

    def await_success(self):
        try:
            wait_for(lambda: 0 in [e["exit_code"] for e in self.events("job_finished")], 600)
        finally:
            print(self.logs("ddpwatch"), self.logs("trainer"))  # shown if the test fails
        assert self._host.run("podman", "wait", f"{self.name}-trainer").strip() == "0"
        assert self.inspect("ddpwatch")["RestartCount"] == 0
        assert not self.events("watchdog_error") + self.events("write_failed")

    def verdicts(self):
        found = self.events("hang_detected") + self.events("rank_crashed")
        return [(event["tier"], event["cause"], event["culprits"]) for event in found]


@pytest.fixture
def play(host, tmp_path):
    yield lambda **options: Pod(host, tmp_path, **options)
    host.run("podman", "pod", "rm", "--all", "--force", "--time=0")


@pytest.mark.parametrize("share", [True, False], ids=["shared processes", "separate processes"])
def test_the_sidecar_diagnoses_and_ends_a_deadlocked_trainer(play, share):
    pod = play(faulty=1, share=share)
    pod.await_success()
    assert pod.verdicts() == [("deadlock", "collective_mismatch", [1])]
    assert pod.inspect("trainer")["RestartCount"] == 1
    assert pod.logs("trainer").count(" finished") == 3
    limits = [event["missing"] for event in pod.events("sidecar_limited")]
    assert ("process_namespace" in limits) != share

    (incident,) = (json.loads(path.read_text()) for path in pod.folder.rglob("incident.json"))
    (where,) = incident["verdict"]["where"]
    assert where["file"] == "/job/train.py"
    assert SCRIPT.splitlines()[where["line"] - 1].endswith("# here")
    assert [bool(rank["threads"][0]["frames"]) for rank in incident["ranks"]] == [True] * 3
    assert "rank 1 called barrier" in (pod.folder / "trainer").read_text()  # its termination log
    assert '"hang_detected"' in pod.logs("ddpwatch")


@pytest.mark.parametrize("variant", ["sidecar", "kubeflow"])
def test_two_pods_give_one_verdict_and_both_trainers_restart(play, variant):
    pods = [play(faulty=3, variant=variant, index=index, nodes=2, ranks=2) for index in (0, 1)]
    for pod in pods:
        pod.await_success()
        assert pod.verdicts() == [("deadlock", "collective_mismatch", [3])]
        assert pod.inspect("trainer")["RestartCount"] == 1
        assert "rank 3 called barrier" in (pod.folder / "trainer").read_text()


def test_a_healthy_trainer_is_left_alone_and_the_sidecar_obeys_sigterm(play, host):
    pod = play(faulty=-1, ranks=2)
    pod.await_success()
    assert (pod.verdicts(), pod.inspect("trainer")["RestartCount"]) == ([], 0)
    sidecar = pod.inspect("ddpwatch")
    assert (sidecar["Config"]["User"], sidecar["EffectiveCaps"] or []) == ("1000:1000", [])
    assert sidecar["HostConfig"]["ReadonlyRootfs"]
    host.run("podman", "stop", "--time=60", sidecar["Id"])
    assert pod.inspect("ddpwatch")["State"]["ExitCode"] == 143
