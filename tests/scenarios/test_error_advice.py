"""Real errors get the right advice, and following it cures them."""

import json
import re
import subprocess
import sys

import msgspec

from ddpwatch.diagnose import errors
from ddpwatch.model import Failure
from tests.support.harness import ROOT, Run, free_port
from tests.support.jobs import blame, ended, marked

# The cause, and a piece of the advice, for each case of curable_errors.py. Model-labelled.
EXPECTED = {
    "mounted_full_disk": ("disk_full", "small/last.pt is full"),
    "mounted_without_inodes": ("disk_full", "inodes"),
    "mounted_read_only": ("file_permission", "fixed/log.txt"),
    "mounted_small_shm": ("shared_memory", "Enlarge it"),
    "file_size_limit": ("disk_full", "large.pt reached this process's limit of 1.0 MiB"),
    "full_disk_in_a_worker": ("disk_full", "write elsewhere"),
    "kept_batches": ("too_many_open_files", "clone"),
    "huge_tensor": ("host_out_of_memory", "the size that was asked for"),
    "cut_in_half": ("checkpoint_damaged", "half.pt (1.0 MiB) is cut off"),
    "cut_early": ("checkpoint_damaged", "early.pt (4.9 KiB) is cut off"),
    "cut_to_nothing_and_reworded": ("checkpoint_damaged", "empty.pt (0 bytes) is cut off"),
    "cut_to_two_bytes": ("checkpoint_damaged", "two.pt (2 bytes) is cut off"),
    "cut_shard": ("checkpoint_damaged", "shards is cut off"),
    "no_metadata": ("checkpoint_damaged", "unfinished: the checkpoint is incomplete"),
    "pickled_arguments": ("checkpoint_refused", "add_safe_globals"),
    "saved_with_the_wrapper": ("checkpoint_mismatch", "inside the wrapper"),
    "another_model": ("checkpoint_mismatch", "Build the one that was saved"),
    "lambda_for_a_spawned_worker": ("not_picklable", "spawned worker"),
    "slow_loader": ("loader_timeout", "Raise it"),
    "killed_worker": ("loader_worker_died", "SIGKILL"),
    "no_launcher": ("launch_variables", "MASTER_ADDR"),
    "no_group": ("process_group_misused", "Call init_process_group before"),
    "second_group": ("process_group_misused", "is_initialized"),
    "no_backend_for_the_cpu": ("wrong_backend", "cpu:gloo"),
    "backend_not_built": ("wrong_backend", '"gloo"'),
    "no_such_interface": ("network_configuration", "GLOO_SOCKET_IFNAME"),
    "wrong_port": ("store_unreachable", "MASTER_PORT"),
    "world_too_large": ("collective_timeout", "WORLD_SIZE"),
    "unused_layer": ("ddp_unused_parameters", "find_unused_parameters=True"),
    "static_graph_that_changes": ("ddp_graph_changed", "Drop it"),
    "reentrant_checkpoints": ("ddp_marked_twice", "use_reentrant=False"),
    "different_models": ("ddp_models_differ", "Build the same one"),
    "relu_in_place": ("inplace_modification", "inplace=True"),
    "too_large_a_thread": ("process_limit", "ulimit -u"),
    "two_meshes": ("dtensor_mixed", "one mesh"),
    "operation_that_dtensor_lacks": ("sharding_misused", "full_tensor()"),
    "frozen_and_trained_in_one_unit": ("sharding_misused", "use_orig_params=True"),
    "resized_after_wrapping": ("sharding_misused", "wrap it afterwards"),
    "two_dtypes_in_one_unit": ("sharding_misused", "one dtype"),
    "still_on_the_meta_device": ("sharding_misused", "to_empty"),
    "submodule_before_the_root": ("sharding_misused", "the root's forward first"),
    "scalar_parameter": ("sharding_misused", "the shape (1,)"),
    "scaler_with_half_weights": ("trainer_configuration", "float32"),
    "compiled_too_often": ("compile_failed", "dynamic"),
    "compiler_that_fails": ("compile_failed", "without torch.compile"),
    "shard_of_data_cut_off": ("data_damaged", "fetch it again"),
}


def test_each_error_gets_advice_that_cures_it(tmp_path):
    namespace = ["unshare", "--map-root-user", "--mount"]
    trial = [*namespace, "mount", "-t", "tmpfs", "none", str(tmp_path)]
    mounts = subprocess.run(trial, capture_output=True).returncode == 0
    command = [sys.executable, ROOT / "tests/support/curable_errors.py"]
    command = [*namespace, *command, "--mount"] if mounts else command
    run = Run(tmp_path, command, {"UNSERVED_PORT": free_port()})
    try:
        run.finish(0)
    finally:
        run.close()
    results = json.loads((tmp_path / "results.json").read_text())
    assert set(results) == {name for name in EXPECTED if mounts or not name.startswith("mounted")}
    wrong = {}
    for name, (before, after) in results.items():
        kind = before and errors.kind_of(msgspec.convert(before, Failure))
        cause, words = EXPECTED[name]
        if not kind or kind.cause != cause or words not in kind.advice or after:
            wrong[name] = kind and kind.advice, *(f and f["message"] for f in (before, after))
    assert not wrong, json.dumps(wrong, indent=1)


def test_a_cut_checkpoint_is_named_and_not_restarted_into(launch):
    script = """
        import os, torch
        if os.path.exists("last.pt"):
            torch.load("last.pt")  # here
        torch.save(torch.ones(1 << 16), "last.pt")
        os.truncate("last.pt", 1 << 17)
        os._exit(9)
    """
    run = launch.run(script, "--max-restarts=10")
    verdict = ended(run, 1)
    assert [i["verdict"]["cause"] for i in run.incidents()] == ["exit_code", "checkpoint_damaged"]
    assert f"{launch.folder}/last.pt (128.0 KiB) is cut off" in verdict["advice"]
    assert marked(verdict)


def test_a_script_with_no_descriptor_left_is_still_heard(launch):
    script = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 1024))
        kept = []
        while len(kept) < 100:
            kept.append(open(__file__))  # here
    """
    verdict = ended(launch.run(script), 1)
    assert blame(verdict) == ("crash", "too_many_open_files", [0])
    assert marked(verdict)
    launch.within("cured").run(script.replace("(64,", "(1024,")).finish(0)


def test_lightnings_words_for_unused_parameters(launch):
    script = """
        import lightning, torch

        class Net(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.used, self.unused = torch.nn.Linear(2, 1), torch.nn.Linear(2, 1)
            def training_step(self, batch):
                return self.used(batch).sum()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.01)

        for strategy in "ddp_find_unused_parameters_true", "ddp":
            trainer = lightning.Trainer(accelerator="cpu", strategy=strategy, max_epochs=1)
            trainer.fit(Net(), torch.utils.data.DataLoader(torch.randn(4, 2)))
            print(f'cured by strategy="{strategy}"', flush=True)
    """
    run = launch.run(script)
    verdict = ended(run, 1)
    assert verdict["cause"] == "ddp_unused_parameters"
    (cure,) = re.findall("cured by (.*)", run.stdout)
    assert cure in verdict["advice"]


def test_a_script_that_spawns_without_a_main_guard(tmp_path):
    script = """\
import multiprocessing
if {guard}:
    worker = multiprocessing.get_context("spawn").Process(target=int)
    worker.start()
    worker.join()
"""
    outputs = []
    for guard in "True", '__name__ == "__main__"':
        (tmp_path / "train.py").write_text(script.format(guard=guard))
        done = subprocess.run([sys.executable, tmp_path / "train.py"], capture_output=True)
        outputs.append(done.stderr.decode())
    kind = errors.classify(outputs[0])
    assert (kind.cause, outputs[1]) == ("main_guard_missing", "")
    assert guard in kind.advice
