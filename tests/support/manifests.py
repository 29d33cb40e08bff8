"""Reads launch/kubernetes, and works out a container's variables as a kubelet would."""

import re

import yaml

from tests.support.harness import ROOT

FOLDER = ROOT / "launch/kubernetes"
INDEX = "batch.kubernetes.io/job-completion-index"
FAILURES = "batch.kubernetes.io/job-index-failure-count"
ONCE_SCHEDULED = {"spec.nodeName": "gpu-node-1", "status.podIP": "127.0.0.1"}
SECRETS = {("ddpwatch", "token"): "not-a-real-secret"}


def load(path):
    return yaml.safe_load((FOLDER / path).read_text())


def job_of(variant):
    """The Job; for the Kubeflow runtime, the template that a JobSet makes its Job from."""
    if variant != "kubeflow":
        return load(f"{variant}/job.yaml")
    (replicated,) = load("kubeflow/runtime.yaml")["spec"]["template"]["spec"]["replicatedJobs"]
    head = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "train-node-0"}}
    return {**head, "spec": replicated["template"]["spec"]}


def pod_of(variant, index=0, failures=0):
    """With what the Job's and the JobSet's controllers add to the template."""
    pod = job_of(variant)["spec"]["template"]
    names = ("batch.kubernetes.io/job-name", "jobset.sigs.k8s.io/jobset-name")
    notes = {INDEX: str(index), FAILURES: str(failures)}
    pod["metadata"] = {"labels": dict.fromkeys(names, "train"), "annotations": notes}
    for container in containers(pod).values():
        container.setdefault("env", []).append(
            {"name": "JOB_COMPLETION_INDEX", "value": str(index)}
        )
    return pod


def containers(pod):
    spec = pod["spec"]
    return {c["name"]: c for c in (*spec.get("initContainers", ()), *spec["containers"])}


def variables(pod, name):
    found = {}
    for entry in containers(pod)[name].get("env", ()):
        match entry.get("valueFrom"):
            case {"fieldRef": {"fieldPath": path}} if path in ONCE_SCHEDULED:
                value = ONCE_SCHEDULED[path]
            case {"fieldRef": {"fieldPath": path}}:
                kind, key = re.fullmatch(r"metadata\.(\w+)\['(.+)'\]", path).groups()
                value = pod["metadata"][kind][key]
            case {"secretKeyRef": secret}:
                value = SECRETS[secret["name"], secret["key"]]
            case _:
                value = re.sub(r"\$\((\w+)\)", lambda used: found[used[1]], entry["value"])
        found[entry["name"]] = value
    return found
