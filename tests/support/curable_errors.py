"""Raises real errors, then follows the advice for each. All share one process and its imports.

Each case takes `cured`, and must fail without it and finish with it. Run as a script, this writes
what the probe makes of every failure to results.json. Give --mount only in a mount namespace.
"""

import argparse
import contextlib
import gzip
import json
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import distribute_tensor, init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from ddpwatch.probe.stacks import exceptions

STATE = {"weight": torch.ones(1 << 19)}  # 2 MiB
CASES = {}
CLEANUP = contextlib.ExitStack()


def case(function):
    CASES[function.__name__] = function
    return function


def limit(which, soft):
    """It lasts until the probe has described the failure."""
    before = resource.getrlimit(which)
    CLEANUP.callback(resource.setrlimit, which, before)
    resource.setrlimit(which, (soft, before[1]))


def join(backend="gloo"):
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)


def train(model, steps=3):
    for step in range(steps):
        model(torch.randn(4, 2, requires_grad=True), step).sum().backward()


class Samples:
    def __init__(self, fetch, count=2):
        self.fetch, self.count = fetch, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.fetch()


class Layers(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.first, self.second, self.run = nn.Linear(2, 2), nn.Linear(2, 2), run

    def forward(self, batch, step):
        return self.run(self, batch, step)


def mount(folder, options):
    os.makedirs(folder, exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "none", folder], check=True)


def cut(path, size):
    torch.save(STATE, "earlier.pt")
    torch.save(STATE, path)
    os.truncate(path, size)


@case
def mounted_full_disk(cured):
    mount("small", "size=8m" if cured else "size=1m")
    torch.save(STATE, "small/last.pt")


@case
def mounted_without_inodes(cured):
    mount("few", "nr_inodes=2")
    Path("few/old.pt").touch()
    if cured:
        os.remove("few/old.pt")
    torch.save(STATE, "few/last.pt")


@case
def mounted_read_only(cured):
    mount("fixed", "rw" if cured else "ro")
    Path("fixed/log.txt").write_text("step 1")


@case
def mounted_small_shm(cured):
    mount("/dev/shm", "size=64m" if cured else "size=1m")
    torch.ones(1 << 20).share_memory_()


@case
def file_size_limit(cured):
    limit(resource.RLIMIT_FSIZE, 1 << (24 if cured else 20))
    torch.save(STATE, "large.pt")


@case
def full_disk_in_a_worker(cured):
    cache = Path("cache" if cured else "/dev/full")
    list(DataLoader(Samples(lambda: cache.write_text("sample")), num_workers=1))


@case
def kept_batches(cured):
    batches = DataLoader(Samples(lambda: torch.ones(1), 80), num_workers=1)
    limit(resource.RLIMIT_NOFILE, len(os.listdir("/proc/self/fd")) + 50)
    return [batch.clone() if cured else batch for batch in batches]


@case
def huge_tensor(cured):
    torch.empty(1 << (10 if cured else 50))


@case
def cut_in_half(cured):
    cut("half.pt", 1 << 20)
    torch.load("earlier.pt" if cured else Path("half.pt"))


@case
def cut_early(cured):
    cut("early.pt", 5000)
    with open("earlier.pt" if cured else "early.pt", "rb") as file:
        torch.load(file)


@case
def cut_to_nothing_and_reworded(cured):
    cut("empty.pt", 0)
    try:
        torch.load("earlier.pt" if cured else "empty.pt")
    except Exception as error:
        raise ValueError("can't resume") from error


@case
def cut_to_two_bytes(cured):
    cut("two.pt", 2)
    torch.load("earlier.pt" if cured else "two.pt")


@case
def cut_shard(cured):
    dcp.save(STATE, checkpoint_id="shards")
    if not cured:
        os.truncate("shards/__0_0.distcp", 0)
    dcp.load(STATE, checkpoint_id="shards")


@case
def no_metadata(cured):
    dcp.save(STATE, checkpoint_id="unfinished")
    if not cured:
        os.remove("unfinished/.metadata")
    dcp.load(STATE, checkpoint_id="unfinished")


@case
def pickled_arguments(cured):
    torch.save(argparse.Namespace(rate=1), "arguments.pt")
    with torch.serialization.safe_globals([argparse.Namespace] * cured):
        torch.load("arguments.pt")


@case
def saved_with_the_wrapper(cured):
    join()
    model = DistributedDataParallel(nn.Linear(2, 2))
    nn.Linear(2, 2).load_state_dict((model.module if cured else model).state_dict())


@case
def another_model(cured):
    nn.Linear(2, 3 if cured else 2).load_state_dict(nn.Linear(2, 3).state_dict())


@case
def lambda_for_a_spawned_worker(cured):
    worker = torch.multiprocessing.get_context("spawn").Process(target=int if cured else lambda: 0)
    with mock.patch.object(sys.modules["__main__"], "__file__", None):  # spares its imports
        worker.start()
    worker.join()


@case
def slow_loader(cured):
    list(
        DataLoader(
            Samples(lambda: time.sleep(0.2) or 0, 1), num_workers=1, timeout=0.01 + 60 * cured
        )
    )


@case
def killed_worker(cured):
    def fetch():
        if torch.utils.data.get_worker_info():
            os.kill(os.getpid(), signal.SIGKILL)
        return 0

    list(DataLoader(Samples(fetch), num_workers=0 if cured else 1))


@case
def no_launcher(cured):
    given = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    with mock.patch.dict(os.environ, given if cured else {}):
        dist.init_process_group("gloo")


@case
def no_group(cured):
    if cured:
        join()
    dist.barrier()


@case
def second_group(cured):
    join()
    if not (cured and dist.is_initialized()):
        join()


@case
def no_backend_for_the_cpu(cured):
    join("cpu:gloo,cuda:gloo" if cured else "cuda:gloo")
    dist.all_reduce(torch.ones(1))


@case
def backend_not_built(cured):
    join("gloo" if cured else "mpi")


@case
def no_such_interface(cured):
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo" if cured else "bond9"):
        join()


@case
def wrong_port(cured):
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    port = server.port if cured else int(os.environ["UNSERVED_PORT"])
    dist.TCPStore("127.0.0.1", port, timeout=timedelta(seconds=60 if cured else 0.05))


@case
def world_too_large(cured):
    dist.TCPStore("127.0.0.1", 0, 1 if cured else 2, True, timedelta(seconds=60 if cured else 0.2))


@case
def different_models(cured):
    def wrap(rank):
        store = dist.FileStore(f"store-{cured}", 2)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        DistributedDataParallel(nn.Linear(2, 2, bias=cured or rank == 0))

    peer = torch.multiprocessing.get_context("fork").Process(target=wrap, args=(0,))
    peer.start()
    CLEANUP.callback(peer.join)
    wrap(1)


@case
def relu_in_place(cured):
    join()
    relu = nn.ReLU(inplace=not cured)
    model = Layers(lambda self, batch, _: self.second(relu(self.first(batch).sigmoid())))
    train(DistributedDataParallel(model))


@case
def unused_layer(cured):
    join()
    model = Layers(lambda self, batch, _: self.first(batch))
    train(DistributedDataParallel(model, find_unused_parameters=cured))


@case
def static_graph_that_changes(cured):
    join()
    model = Layers(lambda self, batch, step: self.first(batch if step else self.second(batch)))
    train(DistributedDataParallel(model, static_graph=not cured, find_unused_parameters=cured), 4)


@case
def reentrant_checkpoints(cured):
    def twice(self, batch, _):
        for _ in range(2):
            batch = checkpoint(self.first, batch, use_reentrant=not cured)
        return self.second(batch)

    join()
    train(DistributedDataParallel(Layers(twice), find_unused_parameters=True))


@case
def too_large_a_thread(cured):
    """A stack that can't be mapped stands in for `ulimit -u`, which does not bind root."""
    threading.stack_size(0 if cured else 1 << 50)
    threading.Thread(target=int).start()


def sharded_layers(*layers):
    join()
    model = nn.Sequential(*layers)
    for part in (*layers, model):
        fully_shard(part)
    return model


@case
def two_meshes(cured):
    join()
    meshes = [init_device_mesh("cpu", (1,), mesh_dim_names=(name,)) for name in ("data", "tensor")]
    first = distribute_tensor(torch.ones(2), meshes[0])
    first + distribute_tensor(torch.ones(2), meshes[0 if cured else 1])


@case
def operation_that_dtensor_lacks(cured):
    join()
    tensor = distribute_tensor(torch.ones(2), init_device_mesh("cpu", (1,)))
    torch.unique_consecutive(tensor.full_tensor() if cured else tensor)


@case
def frozen_and_trained_in_one_unit(cured):
    join()
    layer = nn.Linear(2, 2)
    layer.bias.requires_grad_(False)
    FullyShardedDataParallel(layer, device_id=torch.device("cpu"), use_orig_params=cured)


@case
def resized_after_wrapping(cured):
    join()
    layer = nn.Linear(2, 2, bias=False)
    if cured:
        layer.weight = nn.Parameter(torch.ones(3, 2))
    model = FullyShardedDataParallel(layer, device_id=torch.device("cpu"), use_orig_params=True)
    if not cured:
        layer.weight = nn.Parameter(torch.ones(3, 2))
    model(torch.ones(2))


@case
def two_dtypes_in_one_unit(cured):
    layer = nn.Linear(2, 2)
    layer.bias.data = layer.bias.data.bfloat16()
    sharded_layers(layer.float() if cured else layer)(torch.ones(2))


@case
def still_on_the_meta_device(cured):
    model = sharded_layers(nn.Linear(2, 2, device="meta"))
    if cured:
        model.to_empty(device="cpu")[0].reset_parameters()
    model(torch.ones(2))


@case
def submodule_before_the_root(cured):
    model = sharded_layers(nn.Linear(2, 2))
    for part in (model, model[0]) if cured else (model[0], model):
        part(torch.ones(2))


@case
def scalar_parameter(cured):
    layer = nn.Linear(2, 2)
    layer.temperature = nn.Parameter(torch.ones((1,) if cured else ()))
    sharded_layers(layer)


@case
def scaler_with_half_weights(cured):
    layer, scaler = nn.Linear(2, 2, dtype=None if cured else torch.half), torch.GradScaler("cpu")
    scaler.scale(layer(torch.ones(2, dtype=layer.weight.dtype)).sum()).backward()
    scaler.step(torch.optim.SGD(layer.parameters()))


@case
def compiled_too_often(cured):
    torch.compiler.reset()
    double = torch.compile(lambda x: x * 2, backend="eager", dynamic=cured, fullgraph=True)
    for size in range(2, 12):
        double(torch.ones(size))


@case
def compiler_that_fails(cured):
    def double(x):
        return x * 2

    (double if cured else torch.compile(double, backend=lambda graph, inputs: 1 / 0))(torch.ones(2))


@case
def shard_of_data_cut_off(cured):
    whole = gzip.compress(bytes(range(256)))
    gzip.decompress(whole if cured else whole[:100])


def attempt(function, cured):
    try:
        function(cured)
    except BaseException as error:
        return exceptions.failure(error, fatal=True)
    finally:
        CLEANUP.close()
        if dist.is_initialized():
            dist.destroy_process_group()
    return None


if __name__ == "__main__":
    names = [name for name in CASES if "--mount" in sys.argv or not name.startswith("mounted")]
    results = {name: [attempt(CASES[name], cured) for cured in (False, True)] for name in names}
    Path("results.json").write_text(json.dumps(results))
