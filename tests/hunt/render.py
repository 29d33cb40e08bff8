"""A program as a Python script. RANK says which rank, or which outside party, it plays."""

import textwrap

from tests.hunt.program import COLLECTIVES, flat

_PRELUDE = """\
import asyncio, atexit, os, queue, sys, threading, time, types
import fsspec.asyn, multiprocessing.forkserver
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
{imports}
seen, optimizer = [], torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=1)

def tensor():
    seen.append(torch.full((4,), rank + 1.0))
    return seen[-1]

def compute(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:  # at a fraction of a core, so that many programs can run at once
        sum(range(100_000))
        time.sleep(0.02)

def write(seconds):
    with open(f"shard-{{os.getpid()}}", "wb", buffering=0) as file:
        for _ in range(int(seconds * 10)):
            file.write(bytes(20_000))
            time.sleep(0.1)

def child(seconds):
    if not (pid := os.fork()):
        write(seconds)
        os._exit(0)
    os.waitpid(pid, 0)

def foreign_group(path, name, number):
    store, timeout = dist.FileStore(path, -1), timedelta(minutes=30)
    group, _ = c10d._new_process_group_helper(2, number, [], "gloo", store, name, timeout=timeout)
    c10d._world.pg_group_ranks[group] = {{0: 0, 1: 1}}
    return group

def await_call(name):
    while not os.path.exists(f"{{name}}.called"):
        time.sleep(0.1)

def idle():
    threading.Event().wait()

def beat():
    while True:
        time.sleep(0.5)

def read_from(*delays):
    batches = queue.Queue()
    def read(seconds):
        time.sleep(seconds)  # None raises
        batches.put(1)
    for seconds in delays:
        threading.Thread(target=read, args=[seconds]).start()
    batches.get()

def after(future, body):
    done = threading.Event()
    thread = threading.Thread(target=lambda: (body(), done.set()))
    future.add_done_callback(lambda _: thread.start())
    return types.SimpleNamespace(join=done.wait)

def report():
    {sync}
    os.write(1, f"total {{os.environ['RANK']}} {{int(sum(t[0] for t in seen))}}\\n".encode())
"""


def _block(head, lines):
    return [head, *(f"    {line}" for line in lines or ["pass"])]


class _Renderer:
    def __init__(self, program, number):
        self._world, self._number = program.worlds[number], number
        self._backend = "stand_in" if program.on_nccl else "gloo"
        self._sync = ["torch.cuda.synchronize()"] * program.on_nccl
        self.parties = {}

    def _store(self, life):
        return f"world{self._number}-{life}"

    def _init(self, life):
        """The default group, and every group that any rank uses in this life of the world."""
        groups = {}
        for script in self._world:
            lives = 0
            for op in script:
                lives += op.kind == "reinit"
                used = (each.group for each in flat([op]) if each.group and lives == life)
                groups.update({group.name: group for group in used if group.name != "None"})
        store = f"dist.FileStore({self._store(life)!r}, -1)"
        place = f"rank=rank, world_size={len(self._world)}"
        yield f"dist.init_process_group({self._backend!r}, store={store}, {place})"
        for name, group in sorted(groups.items()):
            # Only gloo raises on a timeout; NCCL aborts the process.
            short = f", timedelta(seconds={group.timeout_s}), 'gloo'" if group.timeout_s else ""
            yield f"{name} = dist.new_group({list(group.members)}{short})"

    def script(self, rank):
        self._life = 0
        lines = [f"rank = {rank}", "atexit.register(report)", *self._init(0)]
        return [*lines, *self._lines(self._world[rank])]

    def _lines(self, ops):
        lines = []
        for op in ops:
            lines += self._statement(op)
        return lines + self._sync

    def _communicate(self, op):
        arguments = {
            "barrier": [],
            "all_reduce": ["tensor()"],
            "all_gather": [
                f"[tensor() for _ in range({len(op.group.members)})]",
                "torch.full((4,), rank + 1.0)",
            ],
        }.get(op.kind, ["tensor()", str(op.peer)])
        name = "i" * bool(op.handle and op.kind not in COLLECTIVES) + op.kind
        arguments += [f"group={op.group.name}"]
        arguments += ["async_op=True"] * bool(op.handle and op.kind in COLLECTIVES)
        return [f"{op.handle} = " * bool(op.handle) + f"dist.{name}({', '.join(arguments)})"]

    def _party(self, op, ours, theirs):
        self.parties[op.handle] = [f"await_call({op.handle!r})", *theirs]
        return [f"open('{op.handle}.called', 'w').close()", *ours]

    def _statement(self, op):
        name, sleep = op.handle, f"time.sleep({op.seconds})"
        body = _block("def body():", self._lines(op.body)) if op.body else []
        match op.kind:
            case "all_reduce" | "broadcast" | "all_gather" | "barrier" | "send" | "recv":
                return self._communicate(op)
            case "wait":
                return [f"{name}.wait()"]
            case "sleep":
                return [sleep]
            case "compute" | "write" | "child":
                return [f"{op.kind}({op.seconds})"]
            case "step":
                return ["optimizer.step()"]
            case "thread":
                return [*body, f"{name} = threading.Thread(target=body)", f"{name}.start()"]
            case "timer":
                return [*body, f"{name} = threading.Timer({op.seconds}, body)", f"{name}.start()"]
            case "pool":
                return [
                    *body,
                    f"{name} = ThreadPoolExecutor(1)",
                    f"{name}.submit(body)",
                    f"{name}.join = {name}.shutdown",
                ]
            case "library_in_pool":
                call = f"fsspec.asyn.sync, fsspec.asyn.get_loop(), asyncio.sleep, {op.seconds}"
                return [*body, f"{name} = after(ThreadPoolExecutor(1).submit({call}), body)"]
            case "task_in_library":
                task = f"asyncio.sleep({op.seconds}), fsspec.asyn.get_loop()"
                return [*body, f"{name} = after(asyncio.run_coroutine_threadsafe({task}), body)"]
            case "fsspec":
                return ["fsspec.asyn.get_loop()"]
            case "tqdm":
                return ["import tqdm", "bar = tqdm.tqdm(total=9)"]
            case "fork_server":
                return ["multiprocessing.forkserver.ensure_running()"]
            case "wandb":
                return ["import wandb", "wandb.run or wandb.init(mode='offline')"]
            case "second_reader":
                return [f"read_from(None, {op.seconds})"]
            case "dead_reader":
                return ["read_from(None)"]
            case "raise_beside_heartbeat":
                return ["threading.Thread(target=beat).start()", "raise ValueError('planted')"]
            case "leave_beside_thread":
                return ["threading.Thread(target=idle).start()", "sys.exit()"]
            case "join":
                return [f"{name}.join()"]
            case "at_exit":
                return [*body, "atexit.register(body)"]
            case "outlive":
                return [*self._sync, *body, "threading.Thread(target=body).start()"]
            case "idle_threads":
                return ["for _ in range(300): threading.Thread(target=idle, daemon=True).start()"]
            case "try_all_reduce" | "try_broadcast":
                source = "" if op.peer is None else f"{op.peer}, "
                call = f"dist.{op.kind[4:]}(torch.ones(4), {source}group={op.group.name})"
                return [*self._sync, *_block("try:", [call]), *_block("except RuntimeError:", [])]
            case "store_wait":
                store = f"store = dist.FileStore({name!r}, -1)"
                theirs = [store, sleep, "store.set('ready', '1')"]
                return self._party(op, [store, "store.wait(['ready'])"], theirs)
            case "foreign":
                path = self._store(self._life) if op.shared_store else name
                ours, theirs = (f"engine = foreign_group({path!r}, {name!r}, {n})" for n in (0, 1))
                send = "dist.broadcast(torch.ones(4), 0, group=engine)"
                receive = "engine.broadcast([torch.ones(4)]).wait()"
                return self._party(op, [ours, send], [theirs, sleep, receive, "time.sleep(999)"])
            case "reinit":
                self._life += 1
                return [*self._sync, "dist.destroy_process_group()", *self._init(self._life)]
            case "raise_in_try":
                return [
                    *_block("try:", ["raise ValueError('planted')"]),
                    *_block("finally:", ["dist.barrier()"]),
                ]
            case "raise_beside_thread":
                return ["threading.Thread(target=idle).start()", "raise ValueError('planted')"]
            case "leave":
                return ["sys.exit()"]
            case "block":
                return ["idle()"]
        raise ValueError(op.kind)


def source(program):
    """Its text, and the names of its outside parties."""
    renderers = [_Renderer(program, number) for number in range(len(program.worlds))]
    parts = {str(n): renderers[w].script(rank) for n, (w, rank) in enumerate(program.places())}
    parties = {name: lines for each in renderers for name, lines in each.parties.items()}
    text = _PRELUDE.format(
        imports="import nccl_stand_in\n" * program.on_nccl,
        sync="torch.cuda.synchronize()" if program.on_nccl else "pass",
    )
    for name, lines in (parts | parties).items():
        text += f"\nif os.environ['RANK'] == {name!r}:\n" + textwrap.indent(
            "\n".join(lines), "    "
        )
    return text + "\n", list(parties)
