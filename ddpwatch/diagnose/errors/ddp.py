"""Errors of DDP and autograd, in torch's words and in the frameworks'."""

from ddpwatch.diagnose.errors.chain import WRAPPED_HAS_IT
from ddpwatch.diagnose.errors.pattern import ErrorPattern
from ddpwatch.model import Cause, Retry

_UNWRAP = (
    "this belongs to your model, and the script asks the data-parallel wrapper for it. Use"
    " model.module, or accelerator.unwrap_model(model)."
)

PATTERNS = (
    ErrorPattern(
        Cause.WRAPPER_MISUSED, r"^AttributeError", Retry.NO, _UNWRAP, within=WRAPPED_HAS_IT
    ),
    ErrorPattern(
        Cause.WRAPPER_MISUSED,
        r"'(Distributed)?DataParallel' object (has no attribute|is not (subscriptable|iterable))"
        r"|object of type '(Distributed)?DataParallel' has no len",
        Retry.NO,
        "the data-parallel wrapper does not pass this on to your model. Use model.module, or"
        " accelerator.unwrap_model(model).",
    ),
    ErrorPattern(
        Cause.DDP_GRAPH_CHANGED,
        r"training graph has changed in this iteration",
        Retry.NO,
        "static_graph=True needs the same parameters to be used in every step. Drop it, and pass"
        " find_unused_parameters=True to DDP.",
    ),
    ErrorPattern(
        Cause.DDP_UNUSED_PARAMETERS,
        r"LightningModule has parameters that were not used in producing the loss",
        Retry.NO,
        "some parameters got no gradient in the step before. Freeze them, or pass"
        ' strategy="ddp_find_unused_parameters_true" to the Trainer.',
    ),
    ErrorPattern(
        Cause.DDP_UNUSED_PARAMETERS,
        r"(?s)Expected to have finished reduction.*Since `find_unused_parameters=True` is enabled",
        Retry.NO,
        "an output of forward() did not reach the loss, or a forward had no backward. Use or detach"
        " every output, and run other forwards under torch.no_grad().",
    ),
    ErrorPattern(
        Cause.DDP_UNUSED_PARAMETERS,
        r"Expected to have finished reduction",
        Retry.NO,
        "some parameters got no gradient in the step before. Freeze them, or pass"
        " ddp_find_unused_parameters=True to TrainingArguments.",
        within=r"/transformers/trainer\.py",
    ),
    ErrorPattern(
        Cause.DDP_UNUSED_PARAMETERS,
        r"Expected to have finished reduction",
        Retry.NO,
        "some parameters got no gradient in the step before. Pass find_unused_parameters=True to"
        " DDP (in accelerate, by DistributedDataParallelKwargs), or use all outputs in the loss.",
    ),
    ErrorPattern(
        Cause.DDP_MARKED_TWICE,
        r"mark a variable ready only once|marked as ready twice",
        Retry.NO,
        "a parameter is used in two backward passes, as under reentrant checkpointing. Pass"
        " use_reentrant=False, or static_graph=True to DDP.",
    ),
    ErrorPattern(
        Cause.DDP_CHECK_FAILED,
        # DDP refuses a model with no parameters earlier, so this count was never received.
        r"DDP expects same model across all ranks[^\n]*inconsistent (0|-\d+|\d{8,}) params",
        Retry.MAYBE,
        "the collective with which DDP compares the models failed, so this count means nothing. A"
        " rank was late or in another call, or NCCL can't connect: see NCCL_DEBUG=INFO, and check"
        " the network and NCCL_SOCKET_IFNAME.",
        symptom=True,
    ),
    ErrorPattern(
        Cause.DDP_MODELS_DIFFER,
        r"DDP expects same model across all ranks|appears not to match (sizes|strides) of the same"
        r" param",
        Retry.NO,
        "the ranks built different models. Build the same one everywhere before wrapping it.",
    ),
    ErrorPattern(
        Cause.INPLACE_MODIFICATION,
        r"needed for gradient computation has been modified by an inplace operation",
        Retry.NO,
        "a tensor changed between forward and backward; torch.autograd.set_detect_anomaly(True)"
        " shows which. Look for inplace=True, `+=` or an early optimizer step. In older torch, DDP"
        " also changes buffers in each forward: with two forwards to one backward, pass"
        " broadcast_buffers=False.",
    ),
    ErrorPattern(
        Cause.DEVICE_MISMATCH,
        r"Expected all tensors to be on the same device|Input type \([\w.]+\) and weight type"
        r" \([\w.]+\) should be the same or input should be a MKLDNN"
        r"|Input type \(torch\.cuda\.(\w+)\) and weight type \(torch\.\1\)",
        Retry.NO,
        "move the model and the batch to this rank's own device. Look for a fixed cuda:0, a tensor"
        " made with no device, or torch.load with no map_location.",
    ),
)
