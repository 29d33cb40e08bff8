"""Errors in loading a checkpoint."""

from dataclasses import replace

from ddpwatch.diagnose.errors.pattern import ErrorPattern
from ddpwatch.model import Cause, Retry

_DAMAGED = ErrorPattern(
    Cause.CHECKPOINT_DAMAGED,
    r"PytorchStreamReader failed (reading (zip archive|file)|locating file data/)"
    r"|unexpected EOF, expected \d+ more bytes|storage has wrong (byte )?size"
    r"|Invalid magic number; corrupt file|filename 'storages' not found"
    r"|Error while deserializing header|Unsupported operand \d+"
    r"|metadata read failed: (Ran out of input|pickle data was truncated|invalid load key)",
    Retry.NO,
    "the file is cut off or damaged. Go back to an earlier checkpoint, or fetch it again. To keep a"
    " kill from cutting one off, save under another name and then os.replace it.",
    # Newer pickle protocols have operands that the weights_only reader lacks.
    unless=r"Unsupported operand (149|14[0-7])\b",
)

PATTERNS = (
    _DAMAGED,
    replace(
        _DAMAGED,
        pattern=r"^(EOFError|BadZipFile)\b|^OSError: \[Errno 22\] Invalid argument$"
        r"|^error: unpack requires a buffer",
        within=r"/torch/serialization\.py:(load|_legacy_load)$|/numpy/lib/\w*npyio\w*\.py:load$"
        r"|\bpickle\.load\(",
    ),
    replace(
        _DAMAGED,
        pattern=r"^UnpicklingError: (invalid load key|pickle data was truncated)",
        # What these unpickle came from another process, not from a file.
        unless=r"/distributed_c10d\.py:|/multiprocessing/(connection|queues|reduction)|\.loads\(",
    ),
    replace(
        _DAMAGED,
        pattern=r"No such file or directory: '[^']*/(\.metadata|__\d+_\d+\.distcp)'",
        advice="the checkpoint is incomplete, as when its save was cut off, or its path is wrong."
        " Load an earlier one, and resume only from folders that have a .metadata file.",
    ),
    ErrorPattern(
        Cause.CHECKPOINT_REFUSED,
        r"Weights only load failed|Unsupported global: GLOBAL ",
        Retry.NO,
        "under weights_only, torch.load takes only tensors and plain values. If you trust the file,"
        " allow the class with torch.serialization.add_safe_globals, or pass weights_only=False.",
        general=True,
        often_caught=True,
    ),
    ErrorPattern(
        Cause.CHECKPOINT_MISMATCH,
        r'(?s)Missing key\(s\) in state_dict: "(?!module\.|_orig_mod\.).*Unexpected key\(s\) in'
        r' state_dict: "(module|_orig_mod)\.|Missing key\(s\) in state_dict: "(module|_orig_mod)\.'
        r'.*Unexpected key\(s\) in state_dict: "(?!\2)',
        Retry.NO,
        "the keys differ by the prefix that DDP (module.) or torch.compile (_orig_mod.) adds. Save"
        " and load the model inside the wrapper, or strip the prefix.",
        often_caught=True,
    ),
    ErrorPattern(
        Cause.CHECKPOINT_MISMATCH,
        r"Error\(s\) in loading state_dict for|Missing key in checkpoint state_dict"
        r"|Size mismatch between saved \S+[^\n]* and current|loaded state dict (has a different"
        r" number of parameter groups|contains a parameter group that doesn't match)",
        Retry.NO,
        "the checkpoint is of another model or optimizer than the script builds. Build the one that"
        " was saved, or load the right checkpoint.",
        often_caught=True,
    ),
)
