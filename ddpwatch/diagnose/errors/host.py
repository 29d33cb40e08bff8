"""Errors of the machine: its disks, memory and limits, and the libraries that are installed."""

from ddpwatch.diagnose.errors.pattern import ErrorPattern
from ddpwatch.model import Cause, Retry

SHARED_MEMORY = ErrorPattern(
    Cause.SHARED_MEMORY,
    r"insufficient shared memory \(shm\)|workers are out of shared memory"
    r"|unable to (write to|resize) file </torch_|unable to allocate shared memory"
    r"|Error while (creating|attaching to) shared memory segment|failed to extend /dev/shm/"
    r"|No space left on device[^\n]*/dev/shm|/dev/shm[^\n]*No space left on device",
    Retry.NO,
    "/dev/shm is full. Enlarge it (docker --shm-size, or an emptyDir in memory), or use fewer"
    " loader workers.",
)
DISK_FULL = ErrorPattern(
    Cause.DISK_FULL,
    r"No space left on device|Not enough disk space\. Needed|database or disk is full",
    Retry.NO,
    "the disk is full, or out of inodes. Free some space, keep fewer checkpoints, or write"
    " elsewhere.",
    unless=r"inotify",
)
FILE_TOO_LARGE = ErrorPattern(
    Cause.DISK_FULL,
    r"\[Errno 27\]|File too large \((os error )?27\)|failed with File too large",
    Retry.NO,
    "the file has reached the largest size that this process or this disk allows. Raise"
    " `ulimit -f`, or save in shards.",
)
WRITE_FAILED = ErrorPattern(
    Cause.WRITE_FAILED,
    r"inline_container\.cc[^\n]*unexpected pos|PytorchStreamWriter failed|iostream error"
    r"|^OSError: (Not enough free space to write|\d+ requested and \d+ written)"
    r"|Error while serializing: (IoError|I/O error)|^RuntimeError: File .* cannot be opened\.$",
    Retry.MAYBE,
    "a write failed, and the library does not say why. Check the disk's free space, your quota, the"
    " folder's permissions and the mount.",
    general=True,
)

PATTERNS = (
    ErrorPattern(
        Cause.TOO_MANY_OPEN_FILES,
        r"Too many open files|received \d+ items of ancdata",
        Retry.NO,
        "the process has run out of file descriptors. Raise `ulimit -n`, and close what the script"
        " opens. Each tensor from a loader worker holds one: clone those that you keep, or call"
        ' torch.multiprocessing.set_sharing_strategy("file_system").',
    ),
    SHARED_MEMORY,
    ErrorPattern(
        Cause.SHARED_MEMORY,
        r"No space left on device",
        Retry.NO,
        SHARED_MEMORY.advice,
        within=r"/multiprocessing/(synchronize|shared_memory|heap)\.py",
    ),
    DISK_FULL,
    ErrorPattern(
        Cause.DISK_FULL,
        r"Disk quota exceeded|\[Errno 122\]|\(os error 122\)",
        Retry.NO,
        "your disk quota, of bytes or of files, is used up. Delete old checkpoints and caches, or"
        " write elsewhere.",
    ),
    FILE_TOO_LARGE,
    WRITE_FAILED,
    ErrorPattern(
        Cause.FILE_SYSTEM,
        r"Stale (NFS )?file handle",
        Retry.YES,
        "a network file system (NFS) lost track of the file: another node replaced or deleted it,"
        " or the server restarted. If it happens again, check the mount, and let only one rank"
        " write the file.",
    ),
    ErrorPattern(
        Cause.FILE_SYSTEM,
        r"Input/output error|Remote I/O error|Structure needs cleaning|Transport endpoint is not"
        r" connected|Cannot send after transport endpoint shutdown",
        Retry.MAYBE,
        "the file system failed, or its mount lost the server. Check the mount and dmesg on this"
        " node.",
        # Sockets and terminals give the same errors.
        unless=r"gloo/|nccl\w+Error|^Dist\w+Error|^> \S*/(socket|ssl|pty|(asyncio|tqdm)/\w+)\.py:"
        r"|\.(shutdown|getpeername|recv|send(all)?)\(|\b(print|input)\(|sys\.std(out|err|in)",
    ),
    ErrorPattern(
        Cause.FILE_PERMISSION,
        r"Read-only file system",
        Retry.NO,
        "the file system is mounted read-only. Write elsewhere, or mount it for writing; if it was"
        " writable before, see dmesg.",
        often_caught=True,
    ),
    ErrorPattern(
        Cause.FILE_PERMISSION,
        r"\[Errno 13\] Permission denied: |Permission denied \((os error )?13\)"
        r"|strerror: Permission denied",
        Retry.NO,
        "the job's user may not use this path. Change its owner or mode, or choose another.",
        often_caught=True,
    ),
    ErrorPattern(
        Cause.LOCKED_MEMORY,
        r"ibv_(reg_mr|create_qp|create_cq)\w* failed with error Cannot allocate memory"
        r"|ibv_(reg_mr|create_qp|create_cq)\w* failed$",
        Retry.NO,
        "InfiniBand can't pin memory. Lift the limit: `ulimit -l unlimited`, or docker --ulimit"
        " memlock=-1.",
    ),
    ErrorPattern(
        Cause.HOST_OUT_OF_MEMORY,
        r"unable to mmap \d+ bytes from file [^\n]*Cannot allocate memory",
        Retry.NO,
        "the process can map no more memory. Clone the tensors that you keep from loader workers,"
        " or raise vm.max_map_count; for one large file, raise `ulimit -v` or ask for more RAM.",
    ),
    ErrorPattern(
        Cause.HOST_OUT_OF_MEMORY,
        r"^(_Array|Arrow)?MemoryError\b|DefaultCPUAllocator: (can't allocate|not enough) memory"
        r"|std::bad_alloc|\[Errno 12\]|Cannot allocate memory \(os error 12\)"
        r"|Failed to CUDA host alloc",
        Retry.MAYBE,
        "the host's RAM, not the GPU's, could not hold this. Check the size that was asked for and"
        " `ulimit -v`; load less at once, use fewer loader workers, or ask for more memory.",
    ),
    ErrorPattern(
        Cause.PROCESS_LIMIT,
        r"can't start new thread|pthread_create\W[^\n]*(failed|Resource temporarily)"
        r"|Thread creation failed|ThreadPoolBuildError[^\n]*(WouldBlock|Resource temporarily)",
        Retry.MAYBE,
        "no more threads can be started. Raise `ulimit -u` or the container's limit of pids, or use"
        " fewer loader workers and a lower OMP_NUM_THREADS.",
    ),
    ErrorPattern(
        Cause.PROCESS_LIMIT,
        r"\[Errno 11\] Resource temporarily unavailable",
        Retry.MAYBE,
        "no more processes can be started. Raise `ulimit -u` or the container's limit of pids, or"
        " use fewer loader workers.",
        within=r"os\.fork\(|/subprocess\.py:_execute_child|^> .*/multiprocessing/popen_",
    ),
    ErrorPattern(
        Cause.LIBRARY_MISMATCH,
        r"\.so[.\d]*: undefined symbol|version `(GLIBC|GLIBCXX|CXXABI)_[\d.]+' not found"
        r"|operator torch(vision|audio)::\w+ does not exist|symbol \S+,? version \S+ not defined"
        r"|compiled with different CUDA (major )?versions|Mismatched NCCL (git )?version"
        r"|NCCL version mismatch",
        Retry.NO,
        "a native library was built for another version of torch, CUDA, NCCL or the system than the"
        " one that was loaded. Install builds that match, on every node, and look for other copies"
        " on LD_LIBRARY_PATH.",
        often_caught=True,
    ),
    ErrorPattern(
        Cause.LIBRARY_MISMATCH,
        r"lib(cu(da|dnn|blas|sparse|fft|rand|solver|pti|file)|nv|[nr]ccl|torch|c10|amdhip|hip|roc"
        r"|MIOpen)[\w-]*\.so[.\d]*: cannot open shared object file",
        Retry.NO,
        "that version of the library is not installed, or not on LD_LIBRARY_PATH. Install the build"
        " of the package that was made for your torch and CUDA or ROCm.",
        often_caught=True,
    ),
)
