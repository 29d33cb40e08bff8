"""The private names of torch's that ddpwatch relies on. The failure names one that has gone."""

import json
import subprocess
import sys

import pytest

from tests.support.nccl import RELEASE

# An expression that must be true, and the release from which it must.
RELIED_ON = {
    "C._dump_fr_trace_json(False, False)": (2, 8),
    "b'frames' in C._dump_fr_trace(True, True, False)": (2, 8),
    "vars(torch)['__getattr__']('_inductor')": (2, 4),
    "C._dump_fr_trace_json(True, False, backend='nccl2')": (2, 15),
    "'backend:' in C._dump_fr_trace_json.__doc__": (2, 15),
    "not dist.is_nccl_available() or C._dump_nccl_trace_json(True, False)": (2, 6),
    "STATUS <= set(dump['pg_status']['0'])": (2, 8),
    "ENTRY <= set(dump['entries'][0])": (2, 8),
    "isinstance(dist.barrier(async_op=True), C.Work)": (2, 4),
    "'gloo' not in c10d._FR_SELF_RECORDING_BACKENDS": (2, 15),
    "group in world.pg_flight_recorder_hooks": (2, 15),
    "world.default_pg is group": (2, 4),
    "world.pg_names[group] == '0'": (2, 4),
    "world.pg_group_ranks[group] == {0: 0}": (2, 4),
    "world.pg_map[group][1].underlying_store": (2, 4),
    "group._get_backend(group._device_types[0]).name() == 'gloo'": (2, 4),
    "group._get_backend(group._device_types[0]).options._timeout": (2, 4),
    "'_check_valid_timeout' in inspect.unwrap(c10d.init_process_group).__code__.co_names": (2, 4),
    "{'rank', 'world_size', 'timeout'} <= variables(c10d.init_process_group)": (2, 4),
    "{'group_name', 'ranks', 'timeout'} <= variables(c10d._new_group_with_tag)": (2, 4),
    "{'dst', 'group', 'tag'} <= variables(c10d.send)": (2, 4),
    "{'src', 'group', 'tag'} <= variables(c10d.recv)": (2, 4),
    "'group' in variables(c10d.destroy_process_group)": (2, 4),
    "'i' in variables(sys.modules['torch.multiprocessing.spawn']._wrap)": (2, 4),
    "torch._compile._disable_dynamo": (2, 4),
    "hasattr(frame, 'set_code_exec_strategy') or frame.skip_code": (2, 4),
    "hasattr(frame, 'skip_code') or frame._FrameExecStrategy and frame._FrameAction": (
        2,
        4,
    ),
    "torch.cuda._initialized is False": (2, 4),
    "{'capture_begin', 'capture_end', 'replay'} <= set(vars(torch.cuda.graphs.CUDAGraph))": (2, 4),
    "{'capture_begin', 'capture_end', 'replay'} <= set(vars(torch.accelerator.graphs.Graph))": (
        2,
        13,
    ),
    "torch.distributed._composable_state._module_state_mapping is not None": (2, 4),
    "C._WorkerServer": (2, 4),
    "ctypes.c_int.in_dll(ctypes.PyDLL('libc10.so', os.RTLD_NOLOAD), 'FLAGS_caffe2_log_level')": (
        2,
        4,
    ),
    "torch._C._autograd._profiler_enabled() is False": (2, 4),
    "torch._C._len_torch_dispatch_stack() == 0 and torch._C.DisableTorchFunction": (2, 4),
    "group._get_sequence_number_for_group() and torch.ones(1)._version == 0": (2, 4),
    "not torch.version.cuda or torch._C._cuda_getDeviceCount": (2, 4),
    "not torch.version.cuda or torch._C._cuda_hasPrimaryContext": (
        2,
        4,
    ),
    "not torch.version.cuda or torch._C._cuda_getArchFlags and torch._C._nccl_version": (2, 4),
    "Agent._invoke_run and Agent._start_workers and Agent._shutdown": (2, 4),
    "Agent._rendezvous and Agent._exit_barrier": (2, 4),
    "{'_remaining_restarts', '_pcontext'} <= attributes(Agent)": (2, 4),
    "launcher.LocalElasticAgent is Agent and launcher.rdzv_registry.get_rendezvous_handler": (2, 4),
    "{'subprocess_handlers', 'error_files'} <= attributes(contexts.SubprocessContext)": (2, 4),
    "{'_pc', '_worker_finished_event'} <= attributes(contexts.MultiprocessContext)": (2, 4),
    "'_bootstrap_store_info' in attributes(DynamicRendezvousHandler)": (2, 8),
    "'_shared_tcp_store_server' in attributes(DynamicRendezvousHandler)": (2, 8),
    "SubprocessHandler._popen": (2, 4),
}
PROGRAM = """
import ctypes, inspect, json, os, sys
os.environ["TORCH_FR_BUFFER_SIZE"] = "9"
import torch, torch._compile, torch.distributed._composable_state
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent as Agent
from torch.distributed.elastic.multiprocessing import api as contexts
from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import DynamicRendezvousHandler
from torch.distributed.launcher import api as launcher

STATUS = {"last_enqueued_collective", "last_completed_collective"}
ENTRY = set(
    "profiling_name retired state collective_seq_id p2p_seq_id is_p2p input_sizes input_dtypes"
    " time_created_ns timeout_ms process_group pg_id record_id".split()
)

def variables(function):
    code = inspect.unwrap(function).__code__
    return {*code.co_varnames, *code.co_cellvars}

def attributes(kind):
    methods = (vars(base).get("__init__") for base in kind.__mro__[:-1])
    return {name for method in methods if method for name in method.__code__.co_names}

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
dist.all_reduce(torch.ones(1))
C, group, found = torch._C._distributed_c10d, dist.group.WORLD, {}
setup = (
    "world = c10d._world",
    "frame = torch._C._dynamo.eval_frame",
    "dump = json.loads(C._dump_fr_trace_json(True, False))",
)
for statement in (*setup, *(f"found[{e!r}] = bool({e})" for e in sys.argv[1:])):
    try:
        exec(statement)
    except Exception as error:
        print(statement, repr(error), file=sys.stderr)
print(json.dumps(found))
"""
EXPECTED = [expression for expression, since in RELIED_ON.items() if since <= RELEASE]


def test_every_private_name_is_there():
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, *EXPECTED], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout.splitlines()[-1])
    if gone := [expression for expression in EXPECTED if not found.get(expression)]:
        pytest.fail("\n".join(["this torch lacks what ddpwatch relies on:", *gone, done.stderr]))
