"""The hunter's model and generator, without running a program."""

import ast

import pytest

from tests.hunt import generate, model, render
from tests.hunt.program import Group, Op, flat

ALL, SIDE = Group("None", (0, 1)), Group("side", (0, 1))
X, Y = Op("all_reduce", ALL), Op("all_reduce", SIDE)


@pytest.mark.parametrize(
    ("first", "second", "finishes"),
    [
        ([X, Y], [X, Y], True),
        ([X, Y], [Y, X], False),
        ([X], [Op("barrier", ALL)], False),
        ([X, X], [X], False),
        ([Op("all_reduce", ALL, handle="w"), Y, Op("wait", handle="w")], [Y, X], True),
        ([Op("thread", handle="t", body=(X,)), Y, Op("join", handle="t")], [Y, X], True),
        ([Op("thread", handle="t", body=(X,)), Op("join", handle="t"), Y], [Y, X], False),
        ([Op("at_exit", body=(X,)), Y], [Y, X], True),
        ([Op("send", ALL, 1)], [Op("recv", ALL, 0)], True),
        ([Op("send", ALL, 1), Op("recv", ALL, 1)], [Op("send", ALL, 0), Op("recv", ALL, 0)], False),
        ([X, Op("reinit")], [Op("reinit"), X], False),
        ([Op("block"), X], [X], False),
    ],
)
def test_what_can_finish(first, second, finishes):
    assert model.can_finish((tuple(first), tuple(second))) is finishes


def test_programs_are_seeded_valid_and_varied():
    kinds = set()
    for seed in range(60):
        healthy, faulty = generate.healthy(seed, True), generate.faulty(seed, True)
        assert healthy == generate.healthy(seed, True)
        assert all(map(model.can_finish, healthy.worlds)) and not model.can_finish(faulty.worlds[0])
        for program in (healthy, faulty):
            ast.parse(render.source(program)[0])
            kinds |= {op.kind for world in program.worlds for ops in world for op in flat(ops)}
    assert {"timer", "pool", "child", "foreign", "store_wait", "try_broadcast", "reinit"} <= kinds
