"""The files in launch/ against ddpwatch's own options and exit codes, with no server."""

import json
import os
import re
import subprocess
import sys

import pytest

from ddpwatch import cli, settings
from ddpwatch.cluster import node_config
from ddpwatch.model import Exit
from tests.support import manifests
from tests.support.harness import ROOT

VARIABLES = {option.variable for option in settings.OPTIONS} | {
    "DDPWATCH_TOKEN",
    "DDPWATCH_ATTEMPT",
}
WATCHERS = [("sidecar", "ddpwatch"), ("kubeflow", "ddpwatch"), ("torchrun", "trainer")]
SBATCH = ROOT / "launch/slurm/train.sbatch"


def mounts(container):
    return {mount["mountPath"]: mount["name"] for mount in container["volumeMounts"]}


@pytest.mark.parametrize(("variant", "name"), WATCHERS)
def test_the_watchers_settings_are_ours_and_match_its_ports_and_volumes(variant, name):
    pod = manifests.pod_of(variant)
    container, variables = manifests.containers(pod)[name], manifests.variables(pod, name)
    assert {name for name in variables if name.startswith("DDPWATCH_")} <= VARIABLES
    loaded = settings.load({}, variables)
    assert loaded.token
    assert {p["name"]: p["containerPort"] for p in container["ports"]} == {
        "metrics": loaded.metrics[1]
    }
    assert str(loaded.dir) in mounts(container)


@pytest.mark.parametrize("variant", ["sidecar", "kubeflow"])
def test_a_sidecar_shares_the_trainers_probe_processes_and_user(variant):
    pod = manifests.pod_of(variant)
    installer, sidecar, trainer = manifests.containers(pod).values()
    folder = manifests.variables(pod, trainer["name"])["PYTHONPATH"]
    assert (installer["args"], sidecar["args"]) == (["install-probe", folder], ["sidecar", folder])
    assert {installer["args"][0], sidecar["args"][0]} <= set(cli.COMMANDS)
    assert len({mounts(container)[folder] for container in (installer, sidecar, trainer)}) == 1
    assert sidecar["restartPolicy"] == "Always" and "restartPolicy" not in installer
    assert pod["spec"]["shareProcessNamespace"]
    assert not any("runAsUser" in each["securityContext"] for each in (sidecar, trainer))
    assert not {"startupProbe", "readinessProbe"} & sidecar.keys()


@pytest.mark.parametrize("variant", ["sidecar", "kubeflow", "torchrun"])
def test_the_restart_budget_is_for_each_node(variant):
    spec = manifests.job_of(variant)["spec"]
    assert spec["backoffLimitPerIndex"] > 0 and "backoffLimit" not in spec
    assert (spec["completionMode"], spec["maxFailedIndexes"]) == ("Indexed", 0)
    assert spec["template"]["spec"]["restartPolicy"] == "Never"


@pytest.mark.parametrize(("variant", "trainer"), [("sidecar", "trainer"), ("kubeflow", "node")])
def test_a_replaced_pod_knows_its_attempt(variant, trainer):
    pod = manifests.pod_of(variant, failures=2)
    for name in (trainer, "ddpwatch"):
        assert manifests.variables(pod, name)["DDPWATCH_ATTEMPT"] == "2"


def test_a_sidecar_knows_its_seat_before_any_rank_starts():
    pod = manifests.pod_of("sidecar", index=1)
    own, trainers = (manifests.variables(pod, name) for name in ("ddpwatch", "trainer"))
    config = node_config.from_variables(own, settings.load({}, own).store)
    assert (config.index, config.count) == (1, 2)
    assert config == node_config.from_variables(trainers, None)


def test_the_kubeflow_runtime_has_the_same_sidecar():
    plain, kubeflow = (manifests.pod_of(v)["spec"] for v in ("sidecar", "kubeflow"))
    for spec in (plain, kubeflow):
        del spec["initContainers"][1]["env"]
    for field in ("initContainers", "volumes", "securityContext"):
        assert plain[field] == kubeflow[field]


@pytest.mark.parametrize("variant", ["sidecar", "torchrun"])
def test_every_node_count_agrees(variant):
    spec, pod = manifests.job_of(variant)["spec"], manifests.pod_of(variant)
    names = manifests.containers(pod).keys() - {"install-probe"}
    counts = {int(manifests.variables(pod, name)["PET_NNODES"]) for name in names}
    assert counts == {spec["completions"]} == {spec["parallelism"]}


def test_the_failure_policy_has_an_answer_for_every_exit_code():
    rules = manifests.job_of("torchrun")["spec"]["podFailurePolicy"]["rules"]
    actions = {c: r["action"] for r in rules for c in r.get("onExitCodes", {}).get("values", ())}
    assert actions.keys() == set(Exit) - {Exit.SUCCESS}
    assert actions[Exit.USAGE] == actions[Exit.HUNG_AT_EXIT] == "FailJob"
    assert actions[Exit.HARDWARE] == "Count"


def test_the_sbatch_script_sets_only_variables_of_ours():
    assert set(re.findall(r"DDPWATCH_\w+", SBATCH.read_text())) <= VARIABLES


def sbatch(folder, code, *words, **env):
    """Runs the script beside commands that only record their arguments."""
    for name, status in {"srun": code, "scontrol": 0}.items():
        record = f"print(json.dumps([{name!r}, *sys.argv[1:]])); sys.exit({int(status)})"
        (folder / name).write_text(f"#!{sys.executable} -S\nimport json, sys; {record}\n")
        (folder / name).chmod(0o755)
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "2"}
    env = {"PATH": f"{folder}:{os.defpath}", **job, **env}
    done = subprocess.run([SBATCH, *words], cwd=folder, env=env, capture_output=True, text=True)
    return done.returncode, [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.parametrize("code", [*Exit, 138, 143])
def test_the_sbatch_script_keeps_the_exit_code_and_requeues_only_for_hardware(tmp_path, code):
    words = ["my train.py", "$(id)", "*", ""]
    found, (srun, *others) = sbatch(tmp_path, code, *words)
    assert (found, srun[-4:]) == (code, words)
    assert others == [["scontrol", "requeue", "7"]] * (code == Exit.HARDWARE)


def test_the_sbatch_script_needs_a_script_and_a_job(tmp_path):
    assert sbatch(tmp_path, 0) == (Exit.USAGE, [])
    assert sbatch(tmp_path, 0, "train.py", SLURM_JOB_ID="") == (Exit.USAGE, [])
