"""What the picture and the timeline say. tests/scenarios/test_page.py shows them in a browser."""

from dataclasses import replace

import pytest

from ddpwatch.page import gpus, graph, stacks, timeline
from ddpwatch.page.view import IncidentView
from tests.support.incidents import enlarged, grid, lost_node, recorded, ring, unequal_sizes


def both_ways(one, other):
    return {f"{one} → {other}", f"{other} → {one}"}


@pytest.mark.parametrize(
    ("incident", "arrows"),
    [
        (recorded("gloo_uneven_batches"), both_ways("rank 1", "ranks 0, 2")),
        (recorded("gloo_wrong_group"), both_ways("rank 2", "ranks 0, 1")),
        (recorded("nccl_barrier"), both_ways("rank 0", "rank 1")),
        (recorded("nccl_recv_cycle"), both_ways("rank 0", "rank 1")),
        (unequal_sizes(), both_ways("rank 0", "rank 1")),
        (recorded("gloo_chain"), {"rank 0 → rank 1", "rank 1 → rank 2"}),
        (recorded("gloo_loader"), {"rank 0 → rank 1"}),
        (recorded("nccl_kernel_timed"), {"rank 0 → rank 1"}),
        (recorded("nccl_kernel"), set()),
        (lost_node(), {"ranks 0, 1 → ranks 2, 3"}),
        (ring(6), {"rank 0 → ranks 1-4", "ranks 1-4 → rank 5", "rank 5 → rank 0"}),
        (grid(16, 9), {"ranks 0, 2-7 → ranks 1, 8, 10-15", "ranks 1, 8, 10-15 → rank 9"}),
    ],
)
def test_arrows_lead_from_waiters_to_holdouts(incident, arrows):
    assert {arrow.caption for arrow in graph.draw(IncidentView(incident)).arrows} == arrows


@pytest.mark.parametrize(
    ("incident", "says", "cells"),
    [
        (recorded("gloo_uneven_batches"), (12, "diverges here"), ["barrier", "all_reduce"]),
        (recorded("gloo_wrong_group"), (11, "diverges here"), ["not called", "all_reduce"]),
        (lost_node(), (5, "unfinished"), ["no record", "all_reduce"]),
        (unequal_sizes(), (3, "diverges here"), ["10 elements", "11 elements"]),
    ],
)
def test_the_mark_is_where_the_ranks_part(incident, says, cells):
    table = timeline.tables(IncidentView(incident)).shown[0]
    assert (table.mark, table.mark_caption) == says
    marked = [row.cells[table.numbers.index(table.mark)] for row in table.rows]
    assert [cell.detail if "element" in cell.detail else cell.name for cell in marked] == cells


def test_gpus_of_several_nodes_stay_apart_and_trouble_comes_first():
    incident = enlarged("gloo_uneven_batches", 64, 9)
    found = list(incident.gpus)
    found[41] = replace(found[41], temperature_c=93)
    cards = gpus.cards(IncidentView(replace(incident, gpus=tuple(found))))
    assert [(card.title, card.troubles) for card in cards.shown[:2]] == [
        ("GPU 1 on node-5, rank 41", ["hot: up to 93 °C"]),
        ("GPU 1 on node-1, rank 9", []),
    ]
    assert cards.rest.startswith("60 more GPUs, none in trouble")


def test_of_many_different_stacks_the_culprits_and_the_commonest_are_shown():
    incident = enlarged("gloo_uneven_batches", 100, 70)
    ranks = list(incident.ranks)
    for n, rank in enumerate(ranks[:50]):
        thread = rank.training_thread
        frames = (replace(thread.frames[0], line=n), *thread.frames[1:])
        ranks[n] = replace(rank, threads=(replace(thread, frames=frames),))
    groups = stacks.groups(IncidentView(replace(incident, ranks=tuple(ranks))))
    assert (groups.shown[0].ranks, len(groups.shown[-1].ranks)) == ([70], 49)
    assert groups.left_out == 50 - (stacks.MAX_GROUPS - 1)
