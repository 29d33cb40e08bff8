"""launch/kubernetes against a real API server and Job controller. No kubelet runs the pods."""

import contextlib
import json
import os
import re
import uuid

import pytest
import yaml

from ddpwatch.model import Exit
from tests.support import manifests
from tests.support.harness import ROOT, wait_for
from tests.support.sandbox import Sandbox, require

API_SERVER = """kube-apiserver --etcd-servers=http://127.0.0.1:2379 --bind-address=127.0.0.1
    --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --cert-dir=certs
    --token-auth-file=tokens.csv --authorization-mode=RBAC --service-cluster-ip-range=10.0.0.0/24
    --service-account-key-file=sa.key --service-account-signing-key-file=sa.key
    --service-account-issuer=https://127.0.0.1:6443 --disable-admission-plugins=ServiceAccount"""
CONTROLLER = """kube-controller-manager --kubeconfig=kubeconfig --controllers=job-controller
    --leader-elect=false --secure-port=0"""
KUBECONFIG = """\
apiVersion: v1
kind: Config
current-context: test
contexts: [{name: test, context: {cluster: test, user: test}}]
users: [{name: test, user: {token: test}}]
clusters:
  - name: test
    cluster: {server: "https://127.0.0.1:6443", certificate-authority: certs/apiserver.crt}
"""
STRICTLY = ("--dry-run=server", "--validate=strict", "--warnings-as-errors")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    require("etcd", "kube-apiserver", "kube-controller-manager", "kubectl", "openssl")
    folder = tmp_path_factory.mktemp("kubernetes")
    (folder / "tokens.csv").write_text("test,admin,1,system:masters\n")
    (folder / "kubeconfig").write_text(KUBECONFIG)
    env = {"KUBECONFIG": folder / "kubeconfig", "HOME": folder}
    with contextlib.closing(Sandbox(folder, env)) as box:
        box.run("openssl", "genrsa", "-out", "sa.key", "2048")
        box.serve("etcd", "etcd", "--data-dir=etcd", "--unsafe-no-fsync")
        box.serve("api", *API_SERVER.split())
        wait_for(lambda: box.run("kubectl", "get", "--raw=/readyz", check=False) == "ok")
        box.serve("controller", *CONTROLLER.split())
        yield box


class Namespace:
    """At the Restricted level: a pod that breaks it is refused, and a Job gets a warning."""

    def __init__(self, cluster):
        self._cluster, self._name = cluster, f"test-{uuid.uuid4().hex[:8]}"
        self.kubectl("create", "namespace", self._name)
        levels = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("warn", "enforce")]
        self.kubectl("label", "namespace", self._name, *levels)

    def kubectl(self, *words, **options):
        return self._cluster.run("kubectl", f"--namespace={self._name}", *words, **options)

    def get(self, *words):
        return json.loads(self.kubectl("get", *words, "--output=json"))

    def await_pods(self, count):
        def pending():
            pods = self.get("pods", "--field-selector=status.phase=Pending")["items"]
            return len(pods) == count and sorted(pods, key=lambda pod: pod["spec"]["hostname"])

        return wait_for(pending)

    def end(self, pod, code, conditions=()):
        """Report what a kubelet would."""
        ended = {"name": "trainer", "state": {"terminated": {"exitCode": code}}}
        status = {"phase": "Failed", "conditions": conditions, "containerStatuses": [ended]}
        patch = ["--subresource=status", "--type=merge", "-p", json.dumps({"status": status})]
        self.kubectl("patch", "pod", pod["metadata"]["name"], *patch)


@pytest.fixture
def space(cluster):
    return Namespace(cluster)


@pytest.mark.parametrize(("variant", "jobs"), [(".", 2), ("sidecar", 1), ("torchrun", 1)])
def test_the_server_accepts_the_jobs(space, variant, jobs):
    said = space.kubectl("apply", *STRICTLY, "-k", manifests.FOLDER / variant)
    kinds = sorted(re.findall(r"^([a-z]+)\S* created", said, re.MULTILINE))
    assert kinds == sorted(["job", "networkpolicy", "service"] * jobs)


def test_the_server_accepts_the_job_in_the_kubeflow_runtime(space):
    job = json.dumps(manifests.job_of("kubeflow"))
    assert "created" in space.kubectl("apply", *STRICTLY, "-f", "-", input=job)


def test_the_kubeflow_runtime_has_only_fields_that_trainer_knows(space):
    models = pytest.importorskip("kubeflow_trainer_api.models")
    runtime = yaml.safe_load(space.kubectl("kustomize", manifests.FOLDER / "kubeflow"))
    # The models drop what they don't know.
    assert models.TrainerV1alpha1ClusterTrainingRuntime.from_dict(runtime).to_dict() == runtime


def test_the_server_would_refuse_a_sidecar_with_ptrace(space):
    job = manifests.job_of("sidecar")
    sidecar = manifests.containers(job["spec"]["template"])["ddpwatch"]
    sidecar["securityContext"]["capabilities"]["add"] = ["SYS_PTRACE"]
    with pytest.raises(AssertionError, match=r'violate PodSecurity "restricted.*SYS_PTRACE'):
        space.kubectl("apply", *STRICTLY, "-f", "-", input=json.dumps(job))


@pytest.mark.parametrize("variant", ["sidecar", "torchrun"])
def test_renamed_pods_find_node_0_and_only_their_own_job_may_reach_them(space, tmp_path, variant):
    base = os.path.relpath(manifests.FOLDER / variant, tmp_path)
    (tmp_path / "kustomization.yaml").write_text(f"resources: [{base}]\nnamePrefix: my-\n")
    space.kubectl("apply", "-k", tmp_path)
    pods = space.await_pods(2)
    (service,), (policy,) = (space.get(kind)["items"] for kind in ("service", "networkpolicy"))
    node_0 = f"{pods[0]['spec']['hostname']}.{service['metadata']['name']}"
    for index, pod in enumerate(pods):
        assert pod["spec"]["subdomain"] == service["metadata"]["name"]
        trainer = manifests.variables(pod, "trainer")
        assert (trainer["PET_MASTER_ADDR"], trainer["PET_NODE_RANK"]) == (node_0, str(index))
        if variant == "sidecar":
            sidecar = manifests.variables(pod, "ddpwatch")
            assert sidecar["DDPWATCH_STORE"].startswith(f"{node_0}:")
            assert sidecar["JOB_COMPLETION_INDEX"] == str(index)

    space.kubectl("apply", "-k", manifests.FOLDER / ({"sidecar", "torchrun"} - {variant}).pop())
    space.await_pods(4)
    for labels in (
        service["spec"]["selector"],
        policy["spec"]["podSelector"]["matchLabels"],
        policy["spec"]["ingress"][0]["from"][0]["podSelector"]["matchLabels"],
    ):
        chosen = space.get("pods", "-l", ",".join(map("=".join, labels.items())))["items"]
        assert [pod["metadata"]["name"] for pod in chosen] == [p["metadata"]["name"] for p in pods]


def test_the_overlay_in_the_manual_works(space, tmp_path):
    page = (ROOT / "docs/recipes/kubernetes.md").read_text()
    overlay = re.search(r"```yaml\n(.*?)```", page, re.DOTALL)
    base = os.path.relpath(manifests.FOLDER, tmp_path)
    (tmp_path / "kustomization.yaml").write_text(overlay[1].replace("../launch/kubernetes", base))
    space.kubectl("apply", "--warnings-as-errors", "-k", tmp_path)
    pod = space.await_pods(4)[0]
    assert all("/" in container["image"] for container in manifests.containers(pod).values())
    assert list(manifests.containers(pod)) == ["install-probe", "ddpwatch", "trainer"]
    for name in ("trainer", "ddpwatch"):
        assert manifests.variables(pod, name)["PET_NNODES"] == "4"


@pytest.mark.parametrize(("variant", "watcher"), [("sidecar", "ddpwatch"), ("torchrun", "trainer")])
def test_a_pod_with_rescue_has_its_folder_on_the_claim(space, variant, watcher):
    space.kubectl("apply", "--warnings-as-errors", "-k", manifests.FOLDER / f"{variant}-rescue")
    pod = space.await_pods(2)[0]
    folder = manifests.variables(pod, watcher)["DDPWATCH_RESCUE"]
    (claimed,) = (v["name"] for v in pod["spec"]["volumes"] if "persistentVolumeClaim" in v)
    for name in {watcher, "trainer"}:
        mounts = manifests.containers(pod)[name]["volumeMounts"]
        assert [m["name"] for m in mounts if folder.startswith(m["mountPath"] + "/")] == [claimed]


def test_the_pods_with_a_spare_meet_at_pod_0_in_no_fixed_order(space):
    space.kubectl("apply", "--warnings-as-errors", "-k", manifests.FOLDER / "torchrun-spares")
    pods = space.await_pods(3)
    for pod in pods:
        found = manifests.variables(pod, "trainer")
        assert (found["PET_NNODES"], found["PET_RDZV_BACKEND"]) == ("2", "c10d")
        pod_0 = f"{pods[0]['spec']['hostname']}.{pod['spec']['subdomain']}"
        assert found["PET_RDZV_ENDPOINT"] == f"{pod_0}:29400"
        assert "PET_NODE_RANK" not in found


def test_a_node_that_stays_broken_fails_the_job_in_the_end(space):
    space.kubectl("apply", "-k", manifests.FOLDER / "torchrun")
    for _ in range(3):
        space.end(space.await_pods(2)[1], Exit.HARDWARE)
    conditions = wait_for(lambda: space.get("job/train-torchrun")["status"].get("conditions"))
    assert {condition["reason"] for condition in conditions} == {"MaxFailedIndexesExceeded"}


@pytest.mark.parametrize("code", [Exit.USAGE, Exit.HUNG_AT_EXIT])
def test_an_exit_that_a_retry_cannot_mend_fails_the_job(space, code):
    space.kubectl("apply", "-k", manifests.FOLDER / "torchrun")
    space.end(space.await_pods(2)[1], code)
    conditions = wait_for(lambda: space.get("job/train-torchrun")["status"].get("conditions"))
    assert {condition["reason"] for condition in conditions} == {"PodFailurePolicy"}


@pytest.mark.parametrize(
    ("code", "conditions", "counted"),
    [
        (Exit.HARDWARE, (), "1"),
        (143, [{"type": "DisruptionTarget", "status": "True"}], "0"),
        (Exit.HUNG, (), "1"),
        (Exit.FAILED, (), "1"),
    ],
)
def test_other_exits_replace_the_pod_and_count_if_the_job_is_at_fault(
    space, code, conditions, counted
):
    space.kubectl("apply", "-k", manifests.FOLDER / "torchrun")
    space.end(space.await_pods(2)[1], code, conditions)
    notes = space.await_pods(2)[1]["metadata"]["annotations"]
    assert notes["batch.kubernetes.io/job-index-failure-count"] == counted


@pytest.mark.parametrize("variant", ["sidecar", "kubeflow"])
@pytest.mark.parametrize("nodes", [1, 12])
def test_a_hang_spends_one_restart_at_any_size(space, variant, nodes):
    job = manifests.job_of(variant)
    labels = {"jobset.sigs.k8s.io/jobset-name": "train"}
    job["spec"]["template"]["metadata"] = {"labels": labels}
    job["spec"] |= {"completions": nodes, "parallelism": nodes, "backoffLimitPerIndex": 1}
    space.kubectl("apply", "-f", "-", input=json.dumps(job))
    for attempt in ("0", "1"):
        pods = space.await_pods(nodes)
        assert not space.get("job", job["metadata"]["name"])["status"].get("conditions")
        for pod in pods:
            assert manifests.variables(pod, "ddpwatch")["DDPWATCH_ATTEMPT"] == attempt
        for pod in pods[: nodes if attempt == "0" else 1]:
            space.end(pod, 137)
    ended = wait_for(lambda: space.get("job", job["metadata"]["name"])["status"].get("conditions"))
    assert {condition["reason"] for condition in ended} == {"MaxFailedIndexesExceeded"}
