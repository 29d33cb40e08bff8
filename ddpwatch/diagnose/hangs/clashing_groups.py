"""Names a `new_group` to which the ranks gave different members. It changes no tier and no blame.

torch names a group after the number of such calls, so two groups then share keys in the store.
"""

from collections import defaultdict
from dataclasses import replace

from ddpwatch import text
from ddpwatch.diagnose.evidence.waits import Ranks
from ddpwatch.diagnose.hangs.advice import Advice
from ddpwatch.model import Cause, Spans, Verdict, members_of

_UNEXPLAINED = (
    Cause.UNRECORDED_WAIT,
    Cause.COLLECTIVE_NEVER_ENDS,
    Cause.CONNECTION_BLOCKED,
    Cause.WAIT_CYCLE,
)


def explain(verdict: Verdict, ranks: Ranks) -> Verdict:
    if verdict.cause not in _UNEXPLAINED:
        return verdict
    members: dict[tuple[str, str], set[Spans]] = defaultdict(set)
    for rank in ranks.values():
        # On a GPU, the groups that are split from one parent may share a name by design.
        for group in () if rank.cuda else rank.groups or ():
            if group.name.isdecimal() and not (group.default or group.foreign or group.reused):
                members[group.store, group.name].add(group.spans)
        call = rank.call
        if call and call.name == "new_group" and rank.world and (call.group or "").isdecimal():
            members[rank.world.store, call.group or ""].add(call.spans)
    for (_, name), lists in members.items():
        if len(lists) > 1:
            one, other = (text.name_ranks(members_of(spans)) for spans in sorted(lists)[:2])
            seen = (
                f"call {name} of new_group was for {one} on some ranks, and for {other} on others"
            )
            return replace(
                verdict, summary=f"{verdict.summary}; {seen}", advice=Advice.NEW_GROUP.says()
            )
    return verdict
