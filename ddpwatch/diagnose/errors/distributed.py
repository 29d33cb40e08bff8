"""Errors of torch.distributed, gloo and NCCL: setting a group up, and losing a peer."""

from ddpwatch.diagnose.errors.pattern import ErrorPattern
from ddpwatch.model import Cause, Retry

MISMATCH_ADVICE = "the ranks made different collective calls. Compare their stacks."
_UNRESOLVED = (
    "the host's name can't be resolved. Check MASTER_ADDR or the rendezvous endpoint, and that each"
    " node's own name is in DNS or /etc/hosts."
)

PATTERNS = (
    ErrorPattern(
        Cause.LAUNCH_VARIABLES,
        r"environment variable \w+ expected, but not set"
        r"|^KeyError: '((LOCAL_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT))'$",
        Retry.NO,
        "the script expects a launcher's variables. Start it with `ddpwatch torchrun`, or set"
        " MASTER_ADDR, MASTER_PORT, WORLD_SIZE, RANK and LOCAL_RANK for each process.",
        often_caught=True,
    ),
    ErrorPattern(
        Cause.PROCESS_GROUP_MISUSED,
        r"Default process group (has not been|is not) initialized",
        Retry.NO,
        "this process has no process group. Call init_process_group before this line, and"
        " destroy_process_group only after it.",
        often_caught=True,
    ),
    ErrorPattern(
        Cause.PROCESS_GROUP_MISUSED,
        r"trying to initialize the default process group twice",
        Retry.NO,
        "init_process_group was called already, perhaps by a framework. Call it only `if not"
        " dist.is_initialized()`.",
        often_caught=True,
    ),
    ErrorPattern(
        Cause.WRONG_BACKEND,
        r"No backend type associated with device type|Tensors must be CUDA and dense"
        r"|NCCL only supports CUDA tensors|ProcessGroupGloo::\w+: unsupported device type",
        Retry.NO,
        "the group has no backend for this tensor's device. Move the tensor to the rank's GPU, or"
        ' give init_process_group both: "cpu:gloo,cuda:nccl".',
    ),
    ErrorPattern(
        Cause.WRONG_BACKEND,
        r"Distributed package doesn't have \w+ built in",
        Retry.NO,
        'this torch build lacks the backend. Use "gloo", or install a build that has it.',
        often_caught=True,
    ),
    ErrorPattern(
        Cause.PORT_IN_USE,
        r"server socket has failed to (listen|bind)",
        Retry.MAYBE,
        "another program, or an earlier job, has the port. Choose another MASTER_PORT.",
    ),
    ErrorPattern(
        Cause.NETWORK_CONFIGURATION,
        r"(?s)(gloo|ifa != nullptr).*Unable to find (address|interface) for"
        r"|gloo.*(ss1\.ss_family == ss2\.ss_family|address family mismatch)",
        Retry.NO,
        "gloo found no usable network interface. Set GLOO_SOCKET_IFNAME to one that this node has"
        " (see `ip addr`), with the same IP version on every node.",
    ),
    ErrorPattern(
        Cause.NETWORK_CONFIGURATION,
        r"Bootstrap ?: no socket interface found|NET/Socket ?: [Nn]o (usable listening )?interface"
        r"|Failed to initialize any NET plugin|Error: network \w+ not found",
        Retry.NO,
        "NCCL found no usable network. Set NCCL_SOCKET_IFNAME to an interface that this node has"
        " (see `ip addr`), and check NCCL_NET and NCCL_IB_HCA.",
    ),
    ErrorPattern(
        Cause.NETWORK_CONFIGURATION,
        r"network addresses[^\n]* cannot be retrieved \(gai error",
        Retry.MAYBE,
        _UNRESOLVED,
    ),
    ErrorPattern(
        Cause.NETWORK_CONFIGURATION,
        r"Name or service not known|Temporary failure in name resolution",
        Retry.MAYBE,
        _UNRESOLVED,
        within=r"/torch/distributed/(rendezvous\.py|elastic/|distributed_c10d\.py)",
    ),
    ErrorPattern(
        Cause.COLLECTIVE_MISMATCH,
        r"op\.preamble\.length <= op\.nbytes|Detected mismatch between collectives"
        r"|Is there a distributed collective mismatch|message truncated : receiving \d+ bytes"
        r"|Cannot apply desired operation due to shape mismatches|NET/IB[^\n]*collective mismatch",
        Retry.NO,
        MISMATCH_ADVICE,
        symptom=True,
    ),
    ErrorPattern(
        Cause.INFINIBAND_ERROR,
        r"NET/(IB|OFI)[^\n]*(Got completion (from peer|with error)|async fatal event|completed with"
        r" error)|Call to ibv_\w+ failed",
        Retry.MAYBE,
        "an InfiniBand or RoCE operation failed. Unless a peer died first, check both ends' links"
        " with ibstat, and NCCL_IB_HCA and NCCL_IB_GID_INDEX. NCCL_IB_DISABLE=1 shows whether the"
        " fabric is at fault.",
        symptom=True,
    ),
    ErrorPattern(
        Cause.COLLECTIVE_TIMEOUT,
        r"Timed out after \d+ seconds waiting for clients"
        r"|Timed out initializing process group in store based barrier",
        Retry.MAYBE,
        "not every rank joined in time. Check that WORLD_SIZE processes were started, with one"
        " MASTER_ADDR and MASTER_PORT. If some are only slow, raise `timeout=` in"
        " init_process_group.",
        symptom=True,
    ),
    ErrorPattern(
        Cause.COLLECTIVE_TIMEOUT,
        r"Watchdog caught collective operation timeout|Timed out waiting \d+ms for (send|recv)"
        r"|wait timeout after \d+ms|failed to pass monitoredBarrier|timed out in monitoredBarrier"
        r"|(^|RuntimeError: |Dist\w+Error: |got error: )Socket Timeout|NCCL operation timed out",
        Retry.MAYBE,
        "torch's own timeout ended a wait. If the late rank was only slow, raise `timeout=` in"
        " init_process_group.",
        symptom=True,
    ),
    ErrorPattern(
        Cause.STORE_UNREACHABLE,
        r"The client socket has (timed out|failed to connect)|TCP client failed to connect"
        r"|connection to the C10d store has failed|Ping failed, invalid value returned from server",
        Retry.MAYBE,
        "no store answered at that address. Check that rank 0 is running, that MASTER_ADDR names"
        " its node and can be resolved, and that every node has the same MASTER_PORT.",
        symptom=True,
    ),
    ErrorPattern(
        Cause.NETWORK_CONFIGURATION,
        r"Gloo connectFullMesh failed|(?i:socket\w*Connect\w*: connect )[^\n]*(No route to host"
        r"|unreachable|timed out|connection abort)",
        Retry.MAYBE,
        "the ranks met, but could not connect to each other. Unless a peer died, one gave an"
        " address that the others can't reach: set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to"
        " the interface that joins the nodes.",
        symptom=True,
        unless=r"(closed|reset) by peer",
    ),
    ErrorPattern(
        Cause.PEER_LOST,
        r"(?s)(gloo|^Dist\w*Error|nccl\w+Error|retrieving ncclUniqueId).*(Connection (closed|reset"
        r"|refused)|Broken pipe|Socket closed|(Read|Write) error|Failed to recv|pair closure)"
        r"|ncclRemoteError|NCCL communicator was aborted|Failed to recv, got 0 bytes",
        Retry.YES,
        "a peer died or the network failed. Look at the other nodes' logs; NCCL_DEBUG=INFO shows"
        " the connection.",
        symptom=True,
    ),
    ErrorPattern(
        Cause.PEER_LOST,
        r"ncclSystemError|NCCL [Ee]rror[^\n]*unhandled system error",
        Retry.YES,
        "a system call failed in NCCL, as one does when a peer dies. Look at the other ranks' logs;"
        " NCCL_DEBUG=INFO names the call.",
        symptom=True,
        general=True,
    ),
    ErrorPattern(
        Cause.GPU_CONFIGURATION,
        r"ncclInvalid(Usage|Argument)",
        Retry.NO,
        "NCCL refused a call, and NCCL_DEBUG=WARN says why. Check first that each rank has a GPU of"
        " its own.",
        general=True,
    ),
    ErrorPattern(
        Cause.NCCL_ERROR,
        r"nccl(UnhandledCuda|Internal)Error|NCCL [Ee]rror[^\n]*(unhandled cuda|internal) error",
        Retry.MAYBE,
        "NCCL met an error that it does not name. Run with NCCL_DEBUG=INFO to see it.",
        general=True,
    ),
)
