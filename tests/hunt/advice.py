"""What a piece of advice claims of a program, and whether the program bears that out."""

import re

from tests.hunt.program import TRANSFERS, flat

# No generated program has a loop over batches, a model that is sharded, a trainer or a compiler.
NEVER_TRUE = {
    r"left the loop|still in the loop|end of the epoch": "a rank had fewer batches",
    r"sharded model|schedule's|sync_dist|metric's|compiling": "a library made the call",
    r"tensors of different sizes": "the sizes differ",
}


def contradicted(program, advice):
    """Returns the claim that is false, if there is one."""
    ops = [op for script in program.worlds[0] for op in flat(script)]
    has_groups = len(program.worlds) > 1 or any(op.group and op.group.name != "None" for op in ops)
    claims = dict(NEVER_TRUE)
    if not has_groups:
        claims[r"`group=`|called new_group"] = "a subgroup is misused"
    if not any(op.kind in TRANSFERS or op.peer is not None for op in ops):
        claims[r"sends and receives"] = "transfers are out of order"
    if not any(op.body for op in ops):
        claims[r"a background thread uses"] = "a thread made a collective"
    return next((claim for words, claim in claims.items() if re.search(words, advice)), None)
