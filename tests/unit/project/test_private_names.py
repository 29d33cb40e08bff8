"""Every private name that the code uses of another package is listed, and torch's still exist.

tests/scenarios/test_private_torch.py has those whose behaviour is checked too.
"""

import ast
import importlib.util
import re
from pathlib import Path

import pytest

from tests.support.harness import ROOT
from tests.support.nccl import RELEASE

# By the file of torch's that has them. With `a|b`, either will do.
OF_TORCH = {
    "_C/_VariableFunctions.pyi": "_foreach_norm",
    "backends/cudnn/__init__.py": "_cudnn",
    "_dynamo/eval_frame.py": "_orig_mod",
    "amp/grad_scaler.py": "_growth_tracker _per_optimizer_states _check_scale_growth_tracker",
    "cuda/__init__.py": "_get_device_properties",
    "distributed/checkpoint/filesystem.py": "_FileSystemWriter",
    "distributed/checkpoint/state_dict_loader.py": "_load_state_dict",
    "distributed/checkpoint/state_dict_saver.py": "_save_state_dict",
    "distributed/distributed_c10d.py": "_ranks",
    "distributed/elastic/agent/server/api.py": "_shutdown_timeout",
    "distributed/elastic/multiprocessing/subprocess_handler/subprocess_handler.py": (
        "_stdout _stderr"
    ),
    "distributed/elastic/rendezvous/dynamic_rendezvous.py": (
        "_Action _RendezvousJoinOp _op_executor _this_node _store"
    ),
    "distributed/fsdp/_fully_shard/_fsdp_param.py": "_module_info _setattr_on_modules",
    "distributed/fsdp/_fully_shard/_fsdp_param_group.py": "_sharded_state",
    "distributed/fsdp/_fully_shard/_fsdp_state.py": (
        "_fsdp_param_group|_fsdp_param_groups _is_root _post_forward _state_ctx"
    ),
    "distributed/fsdp/_fully_shard/_fully_shard.py": "_fsdp_state",
    "distributed/fsdp/__init__.py": "_fully_shard",
    "distributed/fsdp/fully_sharded_data_parallel.py": "_fsdp_wrapped_module",
    "distributed/tensor/_api.py": "_local_tensor",
    "distributed/tensor/placement_types.py": "_StridedShard",
    "nn/modules/module.py": "_buffers _call_impl _modules _parameters",
    "nn/parallel/distributed.py": (
        "_build_debug_param_to_name_mapping _comm_hooks _ddp_ignored _join_config _lazy_init_ran"
        " _post_forward"
    ),
    "optim/lr_scheduler.py": "_wrapped_by_lr_sched",
    "serialization.py": "_load _open_file_like _open_zipfile_writer",
    "utils/data/dataloader.py": (
        "_BaseDataLoaderIter _dataset _dataset_kind _get_data _in_order _index_sampler _iterator"
        " _next_data _next_index _num_workers _num_yielded _persistent_workers _rcvd_idx _reset"
        " _sampler_iter _send_idx _task_info _workers"
    ),
}
OF_PYTHON = """
    _DummyThread _SHUTTING_DOWN _actions _active _args _base _cache _children _context
    _current_exceptions _execute_child _executor_manager_thread _exit _exit_function _fd_to_key
    _forkserver _forkserver_pid _getframe _handle _handle_results _handle_tasks _invoke_excepthook
    _initializing _io _is_gil_enabled _make _name _native_id _opid _pid _pool _queue
    _queue_management_worker _recv _register_atexit _resource_tracker _result_handler _send _signal
    _sock _socket _state _target _task_handler _thread
"""
# The scenarios of each library check these. The first line names a function of torch's builds
# for Intel's GPUs, and the suffix that is taken off such a name.
OF_OTHERS = """
    _dump_xccl_trace_json _json
    _SummaryWriter _atomic_save _batches_that_stepped _checkpoint_connector _checkpoint_io
    _ckpt_path _combined_loader _defaults _experiment _finished _globalstep_last_logged _id _idx
    _initial_global_step _input_request _iterable _kwargs _load_combined_loader_states
    _maybe_log_save_evaluate _ml_flow _poll_until_acquired _private _restarting
    _restore_modules_and_callbacks _results _run _run_id _save_checkpoint _signal_connector
    _state_dicts _total_loss_scalar _update_count _wandb_init
"""


def private_names_in_use():
    """Finds attributes and dotted strings that begin with `_`, and that ddpwatch never defines."""
    paths = [*(ROOT / "ddpwatch/probe").rglob("*.py"), *(ROOT / "ddpwatch/jobs").rglob("*.py")]
    own, attributes, quoted = set(), set(), set()
    for node in (node for path in paths for node in ast.walk(ast.parse(path.read_text()))):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(name, ast.Store()):
                own.add(name)
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                own.add(name)
            case ast.Attribute(attr=name):
                attributes.add(name)
            case ast.Constant(str(text)) if re.fullmatch(r"[\w.]+", text):
                quoted.update(text.split("."))
    found = (attributes - own) | quoted
    return {name for name in found if re.fullmatch(r"_(?!ddpwatch)[A-Za-z]\w+", name)}


def test_no_private_name_is_unlisted():
    checked = (ROOT / "tests/scenarios/test_private_torch.py").read_text()
    listed = re.findall(r"\w+", " ".join([checked, OF_PYTHON, OF_OTHERS, *OF_TORCH.values()]))
    assert private_names_in_use() - set(listed) == set()


@pytest.mark.skipif(RELEASE < (2, 13), reason="older releases lack some, and lose what needs them")
def test_torchs_source_has_each_of_its_own():
    folder = Path(importlib.util.find_spec("torch").origin).parent
    gone = [
        (file, name)
        for file, names in OF_TORCH.items()
        for name in names.split()
        if not re.search(rf"\b({name})\b", (folder / file).read_text())
    ]
    assert gone == []
