"""Real incidents of schema 1, diagnosed again. Only their paths and host names were changed.

`gloo_*` come from CPU ranks, and `nccl_*` and `cuda_*` from tests/gpu. The expected verdicts are
model-labelled, from the fault that each script was given.
"""

import json
from pathlib import Path

import pytest

from ddpwatch.diagnose.diagnosis import diagnose
from ddpwatch.model import encode
from ddpwatch.report import console
from ddpwatch.report.incidents import incident_file

FOLDER = Path(__file__).parent / "recorded"
# Tier, cause, culprits, suspects, and a piece of a line that must be pointed at.
EXPECTED = {
    "gloo_uneven_batches": ("deadlock", "collective_mismatch", (1,), (), "barrier"),
    "gloo_wrong_group": ("deadlock", "wait_cycle", (2,), (), "group=other"),
    "gloo_new_group": ("deadlock", "wait_cycle", (0,), (), "new_group"),
    "gloo_clashing_groups": ("silent", "connection_blocked", (), (), None),
    "gloo_fsdp": ("deadlock", "collective_mismatch", (1,), (), "model("),
    "gloo_loader": ("silent", "loader_blocked", (1,), (), "os.read"),
    "gloo_chain": ("silent", "holdout_blocked", (2,), (), "sleep"),
    "gloo_exit_hang": ("silent", "exit_hang", (0,), (), "sleep"),
    "gloo_timeout": ("crash", "collective_timeout", (1,), (), "while RANK"),
    "gloo_left_early": ("crash", "holdout_ended", (1,), (), None),
    "nccl_barrier": ("deadlock", "collective_mismatch", (), (0, 1), "barrier"),
    "nccl_broadcast": ("deadlock", "collective_mismatch", (), (0, 1), ".item()"),
    "nccl_recv_cycle": ("deadlock", "wait_cycle", (), (0, 1), None),
    "nccl_run_ahead": ("silent", "holdout_blocked", (1,), (), "sleep"),
    "nccl_hook": ("stuck", "stuck_in_backward", (1,), (), "sleep"),
    "nccl_kernel": ("stuck", "collective_never_ends", (), (), None),
    "nccl_kernel_timed": ("stuck", "stuck_on_device", (1,), (), ".item()"),
    "nccl_assert": ("crash", "device_assert", (1,), (), None),
    "nccl_evaluation": ("working", "holdout_working", (0,), (), ".item()"),
    "nccl_long_kernels": ("working", "holdout_working", (0,), (), "synchronize"),
    "cuda_copy": ("stuck", "stuck_in_copy", (0,), (), ".to("),
}


@pytest.mark.parametrize("path", sorted(FOLDER.iterdir()), ids=lambda path: path.stem)
def test_the_verdict(path):
    *blame, code = EXPECTED[path.stem]
    verdict = diagnose(incident_file.load(path).snapshot)
    assert [verdict.tier, verdict.cause, verdict.culprits, verdict.suspects] == blame
    assert code is None or any(code in where.code for where in verdict.where)
    assert len(console.verdict_lines(verdict)) <= 9


def test_groups_that_only_their_members_made_are_not_blamed_on_the_network():
    verdict = diagnose(incident_file.load(FOLDER / "gloo_clashing_groups.json").snapshot)
    assert "for ranks 0, 2 on some ranks, and for ranks 1, 3 on others" in verdict.summary
    assert "whether they are members or not" in verdict.advice


def contains(whole, part):
    if isinstance(part, dict):
        return all(key in whole and contains(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(contains, whole, part))
    return whole == part


@pytest.mark.parametrize("path", sorted(FOLDER.iterdir()), ids=lambda path: path.stem)
def test_it_opens_whole(path):
    assert contains(json.loads(encode(incident_file.load(path))), json.loads(path.read_bytes()))


def test_a_newer_schema_is_refused(tmp_path):
    newer = json.loads((FOLDER / "gloo_chain.json").read_bytes()) | {"schema": 2}
    (tmp_path / "incident.json").write_text(json.dumps(newer))
    with pytest.raises(ValueError, match="upgrade ddpwatch"):
        incident_file.load(tmp_path / "incident.json")
