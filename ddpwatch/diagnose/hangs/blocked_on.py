"""Says what a blocked rank waits for, and the cure. It changes no tier and no blame."""

from dataclasses import replace

from ddpwatch import masking, text
from ddpwatch.diagnose.evidence import children, phases
from ddpwatch.diagnose.evidence.waits import Ranks
from ddpwatch.diagnose.verdicts import headline
from ddpwatch.model import (
    Awaited,
    Cause,
    Child,
    DeadThread,
    RankSample,
    State,
    Tier,
    Verdict,
    WaitKind,
)

_PAUSE = " If the wait is meant, wrap it in ddpwatch.pause()."
_SPAWN = (
    'Start workers with "spawn": multiprocessing.get_context("spawn"), or a DataLoader\'s'
    ' multiprocessing_context="spawn".'
)
OPENMP_ADVICE = (
    f"a fork keeps none of OpenMP's threads, and the child waits for them. {_SPAWN} Or call"
    " torch.set_num_threads(1) first in the child."
)
COPIED_LOCK_ADVICE = (
    f"a fork copies a lock that is held, but not the thread that would release it. {_SPAWN} To wait"
    " for another process, use multiprocessing's locks, events and queues, not threading's."
)
DEATH_ADVICE = (
    "find out why it ended: see its output, and dmesg for the OOM killer. Wait with a timeout, or"
    " use ProcessPoolExecutor, which raises when a worker dies."
)
DEAD_THREAD_ADVICE = (
    "the exception is the cause; the hang only hides it. Fix it, and have the thread hand any"
    " exception to whoever waits for it, as ThreadPoolExecutor does."
)
_EMPTY_LOADER_ADVICE = (
    "this rank's share of the dataset is empty, or smaller than one batch that drop_last=True then"
    " drops. Lower batch_size or set drop_last=False, and check the data's path and filters."
)
_ON_WORKER = "see what the worker is blocked on. Give the wait a timeout."
# What is waited for, the words that bring in its name, and the advice.
_WORDS = {
    WaitKind.STDIN: (
        "standard input",
        ', at the prompt "{}"',
        "nobody may be there to answer. Give the answer beforehand, by a flag, a variable or a"
        " login, or pipe it in; or start the job with `< /dev/null`, so that a question fails at"
        " once.",
    ),
    WaitKind.OUTPUT: (
        "its output to be read",
        "",
        "the pipe that it prints to is full. Keep reading it, or send the output to a file.",
    ),
    WaitKind.FILE: (
        "a file",
        ", {}",
        "the file system does not answer. Check that mount and its server, and see dmesg; or copy"
        " the data to a local disk.",
    ),
    WaitKind.FIFO: (
        "the other end of a FIFO",
        ", {}",
        "start the process that uses the other end, or use a plain file.",
    ),
    WaitKind.FILE_LOCK: (
        "a file lock",
        ", {}",
        "another process holds it, perhaps a rank that waits for this one: release it before any"
        " collective. If a killed run left a lock file behind, delete it.",
    ),
    WaitKind.NEW_FILE: (
        "a file to appear",
        ", {}",
        "whoever writes it must do so before waiting for this rank, at the same path, on a file"
        " system that both can see." + _PAUSE,
    ),
    WaitKind.CONNECT: (
        "a connection",
        " to {}",
        "that address does not accept it. Check the server and the route to it, or work offline;"
        " give the call a timeout.",
    ),
    WaitKind.ACCEPT: (
        "a client to connect",
        " to {}",
        "start the client, and check which address it uses; or give the socket a timeout." + _PAUSE,
    ),
    WaitKind.SOCKET: (
        "the other end of a socket",
        ", {}",
        "that peer does not answer. Check it, and give the call a timeout: `timeout=` in requests"
        " and urllib, or socket.setdefaulttimeout().",
    ),
    WaitKind.PIPE: (
        "the other end of a pipe",
        "",
        "the process at the other end neither writes nor reads. See its stack, and close this"
        " process's own copy of that end, so that a read ends when the other process does.",
    ),
    WaitKind.LOCK: (
        "a lock",
        ", `{}`",
        "its holder does not release it. Take it with `with`, in the same order everywhere, and use"
        " an RLock if one thread takes it twice." + _PAUSE,
    ),
    WaitKind.EVENT: (
        "an event or a condition",
        ", `{}`",
        "the code that should set it may have died or be blocked; wait with a timeout." + _PAUSE,
    ),
    WaitKind.QUEUE: (
        "an item from a queue",
        ", `{}`",
        "its producer has ended or is blocked. Have it put an end marker in a `finally`, or get"
        " with a timeout." + _PAUSE,
    ),
    WaitKind.FULL_QUEUE: (
        "a queue to be drained",
        ", `{}`",
        "its consumer has ended or is blocked, or does not call task_done()." + _PAUSE,
    ),
    WaitKind.THREAD: (
        "a thread",
        ", {}",
        "see that thread's stack. Tell it to stop before the join, or join with a timeout."
        + _PAUSE,
    ),
    WaitKind.FUTURE: (
        "a future's result",
        "",
        "see the stack of the thread that runs its task; wait with a timeout." + _PAUSE,
    ),
    WaitKind.OPENMP: ("OpenMP's threads", "", OPENMP_ADVICE),
    WaitKind.CHILD: ("a child process", "", "see what the child is blocked on." + _PAUSE),
    WaitKind.POOL: ("a pool's worker", "", _ON_WORKER),
    WaitKind.EXECUTOR: ("a pool's worker", "", _ON_WORKER),
    WaitKind.LOADER: ("a loader's worker", "", ""),
}
# Their own advice is more to the point than a wait's.
_KEEP_ADVICE = (Cause.COMPILE_BLOCKED, Cause.EXIT_BLOCKED)
_POLLED = (WaitKind.FILE_LOCK, WaitKind.NEW_FILE)  # polling for these can pass for work
_MAX_DEPTH = 4


def _shown(words: str) -> str:
    return text.shorten(text.printable(masking.redact(words).strip()), 160)


def subject(awaited: Awaited) -> str:
    what, naming, _ = _WORDS[awaited.kind]
    named = naming.format(_shown(awaited.name)) if awaited.name else ""
    mount = f", on the mount {_shown(awaited.mount)}" if awaited.mount else ""
    return what + named + mount


def death(thread: DeadThread) -> str:
    """Returns the words that follow a wait's subject."""
    frame = phases.users_frame(thread.failure.frames)
    place = f" at {_shown(frame.file.rpartition('/')[2])}:{frame.line}" if frame else ""
    return (
        f"; the thread {_shown(thread.name)} used it, and died of {headline(thread.failure)}{place}"
    )


def label(child: Child) -> str:
    return f"pid {child.pid}" + (f", {_shown(child.name)}" if not child.threads else "")


def fate(child: Child) -> str:
    """Says how a child that has exited did so."""
    code = child.exit_code
    if code is None or code >= 0:
        return "has exited" + (f" with code {code}" if code is not None else "")
    return f"was killed by signal {-code}"


def deadlock(child: Child) -> tuple[str, str]:
    """Says what a forked child that can't wake is blocked on, and the cure."""
    if children.in_openmp(child):
        where = f"was forked after OpenMP had started, and is blocked in it{children.line(child)}"
        return where, OPENMP_ADVICE
    where = (
        f"was forked, and waits{children.line(child)} on a lock that no thread is left to release"
    )
    return where, COPIED_LOCK_ADVICE


def _most_telling(candidates: list[Child]) -> Child | None:
    def order(child: Child) -> tuple[bool, ...]:
        died = child.state is State.EXITED and child.exit_code != 0
        return children.is_deadlocked(child), died, bool(children.line(child))

    return max((c for c in candidates if not children.has_no_task(c)), key=order, default=None)


def _follow(awaited: Awaited, rank: RankSample, depth: int) -> tuple[str, str]:
    """Describes the wait, through any children that it leads to, and gives advice for it."""
    words = subject(awaited)
    advice = _WORDS[awaited.kind][2]
    if awaited.dead_thread:
        return words + death(awaited.dead_thread), DEAD_THREAD_ADVICE
    child = _most_telling([each for each in rank.children if each.pid in awaited.pids])
    if child is None or depth == _MAX_DEPTH:
        return words, advice
    shared = awaited.kind in (WaitKind.QUEUE, WaitKind.PIPE)
    words += f"; its child ({label(child)})" if shared else f" ({label(child)}), which"
    if child.state is State.EXITED:
        return f"{words} {fate(child)}", DEATH_ADVICE
    if child.state is State.STOPPED:
        return f"{words} is stopped", f"`kill -CONT {child.pid}` resumes it."
    if children.is_deadlocked(child) or (child.forked and children.in_openmp(child)):
        where, cure = deadlock(child)
        return f"{words} {where}", cure
    if awaited.kind is WaitKind.CHILD and children.flushes_queue(child):
        cure = "a process can't exit until its queued items are read. Empty the queue, then join."
        return f"{words} has finished, but waits for its queue to be emptied", cure
    if child.awaited is None or child.awaited.kind not in _WORDS:
        return f"{words} stands still{children.line(child)}", advice
    inner, cure = _follow(child.awaited, rank, depth + 1)
    if awaited.kind is WaitKind.CHILD and child.awaited.kind is WaitKind.OUTPUT:
        cure = "a child can't go on while its output is unread. Use communicate(), not wait()."
    return f"{words} waits{children.line(child)} for {inner}", cure


def _lock_holders(awaited: Awaited, rank: RankSample, ranks: Ranks) -> str:
    if awaited.kind is not WaitKind.FILE_LOCK or not awaited.pids:
        return ""
    holding = [n for n, r in ranks.items() if r.pid in awaited.pids and r.node == rank.node]
    return f", held by {text.name_ranks(holding) if holding else f'pid {awaited.pids[0]}'}"


def _empty_loader(verdict: Verdict, empty: list[RankSample]) -> Verdict:
    settings = empty[0].awaited.name if empty[0].awaited else ""
    summary = (
        f"{text.name_ranks(rank.rank for rank in empty)} {'loops' if len(empty) == 1 else 'loop'}"
        " over a DataLoader that yields no batch" + (f" ({_shown(settings)})" if settings else "")
    )
    return replace(verdict, cause=Cause.LOADER_EMPTY, summary=summary, advice=_EMPTY_LOADER_ADVICE)


def explain(verdict: Verdict, ranks: Ranks) -> Verdict:
    """Adds to a verdict on holdouts what the first of them waits for."""
    waits = {n: wait for n in verdict.culprits if (wait := ranks[n].awaited)}
    if empty := [ranks[n] for n, wait in waits.items() if wait.kind is WaitKind.EMPTY_LOADER]:
        return _empty_loader(verdict, empty)
    if verdict.tier is Tier.WORKING:
        waits = {number: wait for number, wait in waits.items() if wait.kind in _POLLED}
    if not waits:
        return verdict
    number, first = next(iter(waits.items()))
    words, advice = _follow(first, ranks[number], 0)
    alike = all(subject(w) == subject(first) and w.pids == first.pids for w in waits.values())
    everyone = alike and len(waits) == len(verdict.culprits)
    lead = ", waiting for " if everyone else f"; rank {number} waits for "
    summary = verdict.summary + lead + words + _lock_holders(first, ranks[number], ranks)
    keep = not advice or verdict.cause in _KEEP_ADVICE
    return replace(verdict, summary=summary, advice=verdict.advice if keep else advice)
