"""Whether a world can finish, and what it then computes.

An operation completes when every member has issued the same one at the same place in its group's
order. One thread of a rank uses each group, so the outcome does not depend on timing. Pauses,
outside parties and caught timeouts always end, so they are no obstacle.
"""

from collections import defaultdict

from tests.hunt.program import COLLECTIVES, HALTS, HELPERS, LAST_ACTS, TRANSFERS, flat


class _Simulation:
    def __init__(self, world):
        self._size = len(world)
        self._issued = defaultdict(lambda: defaultdict(list))  # by channel and rank
        self.threads = [self._main(rank, script) for rank, script in enumerate(world)]
        self.moves = 0

    def _issue(self, rank, life, op):
        """Returns a test of whether it has completed."""
        if op.kind in TRANSFERS:
            members = (rank, op.peer) if op.kind == "send" else (op.peer, rank)
            channel, call = (life, op.group, members), "transfer"
        elif op.kind == "reinit":
            channel, members, call = "reinit", range(self._size), op.kind
        else:
            channel, members, call = (life, op.group), op.group.members, (op.kind, op.peer)
        calls, place = self._issued[channel], len(self._issued[channel][rank])
        calls[rank].append(call)
        return lambda: all(calls[member][place : place + 1] == [call] for member in members)

    def _run(self, rank, script, life, ended):
        handles = {}
        for op in script:
            self.moves += 1
            done = None
            if op.kind in (*COLLECTIVES, *TRANSFERS, "reinit"):
                done = self._issue(rank, life, op)
                life += op.kind == "reinit"
                if op.handle:
                    handles[op.handle], done = done, None
            elif op.kind in HELPERS:
                finished = []
                self.threads.append(self._run(rank, op.body, life, finished))
                handles[op.handle] = finished.__len__
            elif op.kind in ("wait", "join"):
                done = handles.get(op.handle, bool)  # one that is not there yet never completes
            elif op.kind in HALTS:
                done = bool
            while done and not done():
                yield
        self.moves += 1
        ended.append(True)

    def _main(self, rank, script):
        last = [op for each in script if each.kind in LAST_ACTS for op in each.body]
        return self._run(rank, (*script, *last), 0, [])


def can_finish(world):
    simulation, before = _Simulation(world), -1
    while simulation.threads and simulation.moves != before:
        before = simulation.moves
        for thread in list(simulation.threads):
            if next(thread, "ended") == "ended":
                simulation.threads.remove(thread)
    return not simulation.threads


def total(rank, script):
    """The sum of the tensors that it has had at the end. Each starts as its rank + 1."""

    def value(op):
        if op.kind in ("all_reduce", "all_gather"):
            return sum(member + 1 for member in op.group.members)
        if op.kind in ("broadcast", "recv"):
            return op.peer + 1
        return rank + 1 if op.kind == "send" else 0

    return sum(map(value, flat(script)))
