"""Errors of FSDP, DTensor and DeepSpeed."""

from ddpwatch.diagnose.errors.pattern import ErrorPattern
from ddpwatch.model import Cause, Retry

PATTERNS = (
    ErrorPattern(
        Cause.DTENSOR_MIXED,
        r"mixed torch\.Tensor and DTensor",
        Retry.NO,
        "an operation was given a plain tensor and a DTensor. Call a sharded module as module(x),"
        " not by its forward or its weight; shard every parameter before making the optimizer; or"
        " convert one side, with distribute_tensor() or full_tensor().",
    ),
    ErrorPattern(
        Cause.DTENSOR_MIXED,
        r"cross-mesh operation|All operands in \S+ must have the same mesh|with different meshes",
        Retry.NO,
        "an operation was given DTensors of different meshes. Put them on one mesh. In an optimizer"
        " or in clipping, give each mesh's parameters their own group, or pass foreach=False.",
    ),
    ErrorPattern(
        Cause.SHARDING_MISUSED,
        r"does not have a sharding strategy registered",
        Retry.NO,
        "DTensor does not support this operation. Run it on to_local() or full_tensor(), or upgrade"
        " torch.",
    ),
    ErrorPattern(
        Cause.SHARDING_MISUSED,
        r"Sharding propagation failed",
        Retry.NO,
        "DTensor could not work out how to shard this operation's result. If its arguments would"
        " be right for plain tensors, run it on full_tensor() or to_local().",
        general=True,
    ),
    ErrorPattern(
        Cause.SHARDING_MISUSED,
        r"Must flatten tensors with uniform `?requires_grad",
        Retry.NO,
        "FSDP can't flatten frozen and trained parameters together. Pass use_orig_params=True, or"
        " wrap them apart.",
    ),
    ErrorPattern(
        Cause.SHARDING_MISUSED,
        r"Must flatten tensors with uniform dtype|FSDP expects uniform (original parameter"
        r"|\w+) dtype",
        Retry.NO,
        "the parameters of one FSDP unit have different dtypes. Cast the model to one dtype before"
        " sharding it, adapters included, or shard those parameters apart.",
    ),
    ErrorPattern(
        Cause.SHARDING_MISUSED,
        r"FSDP parameters should be materialized from meta device",
        Retry.NO,
        "some parameters are still on the meta device. After sharding, call to_empty(device=...),"
        " and then initialize or load the weights.",
    ),
    ErrorPattern(
        Cause.SHARDING_MISUSED,
        r"Non-root FSDP instance's `_is_root`|FSDP state has already been lazily initialized",
        Retry.NO,
        "a sharded submodule ran before the root module did. Run the root's forward first, as"
        " model(x).",
    ),
    ErrorPattern(
        Cause.SHARDING_MISUSED,
        r"(FSDP|fully_shard) doesn't support s(ca|al)lar parameters",
        Retry.NO,
        "FSDP can't shard a parameter with no dimensions. Give it the shape (1,).",
    ),
    ErrorPattern(
        Cause.SHARDING_MISUSED,
        r"Cannot writeback when the (parameter|gradient) shape changes",
        Retry.NO,
        "a parameter was resized or replaced after FSDP had wrapped it. Change the model first, as"
        " by resize_token_embeddings, and wrap it afterwards.",
    ),
    ErrorPattern(
        Cause.SHARDING_MISUSED,
        r"'weight' must be 2-D",
        Retry.NO,
        "an embedding's weight is not a matrix. Under FSDP or ZeRO-3 it is a flat shard outside the"
        " root's forward: call the model itself, or gather the weights with summon_full_params or"
        " GatheredParameters.",
    ),
    ErrorPattern(
        Cause.COLLECTIVE_MISMATCH,
        r"Forward order differs across ranks|disagreement on list (length|contents) between rank",
        Retry.NO,
        "the ranks ran different layers of a sharded model. Every rank must run the forward of"
        " every sharded module, in one order. Give a skipped one a dummy input.",
    ),
    ErrorPattern(
        Cause.LOSS_OVERFLOW,
        r"Current loss scale already at minimum|Minimum loss scale reached",
        Retry.NO,
        "the gradients overflow or are NaN at every loss scale, so float16 can't hold this model's"
        " values. Train in bfloat16, or lower the learning rate, and check the data for NaN.",
    ),
    ErrorPattern(
        Cause.TRAINER_CONFIGURATION,
        r"Attempting to unscale FP16 gradients",
        Retry.NO,
        "a loss scaler needs trained weights in float32. Load those in float32 and use autocast, or"
        " train in bfloat16 with no scaler.",
    ),
    ErrorPattern(
        Cause.TRAINER_CONFIGURATION,
        r"train_batch_size is not equal to micro_batch_per_gpu",
        Retry.NO,
        "DeepSpeed's batch sizes don't fit this number of ranks. Leave train_batch_size out of its"
        ' config, or under Trainer set the batch sizes to "auto".',
    ),
    ErrorPattern(
        Cause.TRAINER_CONFIGURATION,
        r"ZeRO-Offload with a client provided optimizer|using an untested ZeRO Optimizer"
        r"|no_sync context manager is incompatible with gradient partitioning"
        r"|DeepSpeed config values that mismatch TrainingArguments|Type fp16 is not supported",
        Retry.NO,
        "DeepSpeed refuses this combination of settings. Change the one that the error names, in"
        " its config.",
    ),
    ErrorPattern(
        Cause.DDP_MARKED_TWICE,
        r"has already been reduced\.\s+Gradient computed twice",
        Retry.NO,
        "under ZeRO, a parameter got two gradients in one backward pass, as with reentrant"
        " checkpointing. Pass use_reentrant=False.",
    ),
)
