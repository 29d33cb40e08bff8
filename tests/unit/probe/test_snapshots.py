"""The pure parts of snapshots: the encoding, the heads, and the ranks' agreement."""

import collections
import json
import random

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ddpwatch.probe.hooks import loaders
from ddpwatch.probe.hooks.loaders import Loader
from ddpwatch.probe.snapshots import peers
from ddpwatch.probe.snapshots.named import Surroundings
from ddpwatch.probe.snapshots.rounds import RoundCall, Rounds
from ddpwatch.probe.snapshots.state.encoding import Decoder, Encoder
from ddpwatch.probe.snapshots.state.objects import Restorer
from ddpwatch.probe.snapshots.storage import parts
from ddpwatch.probe.snapshots.storage.writer import _chunks
from ddpwatch.watchdog.recovery import export
from ddpwatch.watchdog.recovery.archive import Rescue

DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64, torch.uint8]


@st.composite
def tensors(draw):
    shape = draw(st.lists(st.integers(0, 4), max_size=3))
    values = (
        torch.arange(torch.Size(shape).numel()).reshape(shape).to(draw(st.sampled_from(DTYPES)))
    )
    turned = values.permute(draw(st.permutations(range(len(shape)))))
    return turned[::2] if shape and draw(st.booleans()) else turned


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5)
KEYS = st.integers() | st.text(max_size=3) | st.tuples(st.integers())


def trees(leaves):
    def grow(inner):
        lists = st.lists(inner, max_size=3)
        return lists | lists.map(tuple) | st.dictionaries(KEYS, inner, max_size=3)

    return st.recursive(leaves, grow, max_leaves=8)


OTHERS = st.sampled_from(
    [
        b"\0\xff",
        1j,
        range(1, 9, 2),
        {1, 2},
        torch.float16,
        numpy.float32(0.1),
        numpy.arange(6).reshape(2, 3).T,
        numpy.zeros((0, 2)),
        collections.Counter({3: 1}),
        collections.deque([1], maxlen=2),
    ]
)


def described(value):
    if isinstance(value, dict):
        return type(value), [(key, described(item)) for key, item in value.items()]
    if isinstance(value, (list, tuple)):
        return type(value), list(map(described, value))
    if hasattr(value, "tolist"):
        return type(value), value.dtype, tuple(value.shape), value.tolist()
    return repr(value)


def sections_of(state):
    encoder = Encoder(lambda _: False)
    found = {"tree": encoder.document(state)}
    for name, entries in encoder.entries.items():
        found[name] = bytearray(b"".join(bytes(chunk) for chunk in _chunks(entries)))
    return found


@given(trees(SCALARS | tensors() | OTHERS))
def test_any_state_comes_back_as_it_was(state):
    assert described(Restorer().owned(Decoder(sections_of(state), list).state())) == described(
        state
    )


@settings(max_examples=40)
@given(trees(SCALARS | tensors()))
def test_torch_reads_an_exported_rescue_as_the_same_state(tmp_path_factory, state):
    folder = tmp_path_factory.mktemp("export") / "job"
    folder.mkdir()
    sections = sections_of({"objects": [{"thing": state}]})
    head = {"step": 3, "sections": {k: parts.store(str(folder), [v]) for k, v in sections.items()}}
    path = export.write(Rescue(folder, parts.SetName(1, 1, "0" * 8), {0: head}), set())
    loaded = torch.load(path, weights_only=True)
    assert described(loaded) == described({"format": 1, "step": 3, "thing": state})


HEAD = {"format": 1, "world": 1, "nodes": 1, "step": 7, "run": "r", "place": "p", "sections": {}}


@given(st.data())
def test_a_head_with_any_byte_changed_is_refused_or_still_says_the_same(data):
    text = bytearray(parts.head_bytes(HEAD))
    text[data.draw(st.integers(0, len(text) - 1))] = data.draw(st.integers(0, 255))
    try:
        assert parts.parse_head(bytes(text), "head") == HEAD
    except parts.RescueError as error:
        assert "damaged" in str(error) or "upgrade" in str(error)


@pytest.mark.parametrize("file", ["../secret", "/etc/passwd", ".draft.1", ""])
def test_a_head_names_no_file_outside_its_folder(file):
    head = {**HEAD, "sections": {"own": {"file": file, "size": 1, "sha256": None}}}
    with pytest.raises(parts.RescueError, match="damaged"):
        parts.parse_head(parts.head_bytes(head), "head")


class Rank:
    """Takes steps and polls in any order, with no regard for the other ranks' pace."""

    def __init__(self, number, size, store):
        self.peers = peers.Peers()
        self.peers.rank, self.peers.size, self.peers._own, self.peers.session = (
            number,
            size,
            store,
            "s",
        )
        self.rounds = Rounds(self.peers, lambda *_: True, self._settled)
        self.position, self.written, self.outcomes = 0, {}, {}

    def _settled(self, whole):
        self.outcomes[self.rounds.number] = whole

    def step(self):
        self.position += 1
        if (call := self.rounds.call) and [self.position] >= call.position:
            self.written[self.rounds.number] = self.position
            self.rounds.report(json.dumps(self.position))

    def poll(self, draw):
        self.rounds.ready, self.rounds.urgent = draw.random() < 0.7, draw.random() < 0.1
        self.rounds.proposal = RoundCall([self.position + draw.randint(0, 9)], False)
        self.rounds.latest = [self.position + 99]
        self.rounds.advance()


@pytest.mark.parametrize("seed", range(40))
def test_ranks_agree_on_each_round_and_a_whole_set_is_of_one_step(seed):
    draw, store = random.Random(seed), peers._OwnStore()
    ranks = [Rank(number, 3, store) for number in range(3)]
    for _ in range(300):
        for rank in draw.sample(ranks, 3):
            rank.step()
            if draw.random() < 0.5:
                draw.choice(ranks).poll(draw)
        numbers = [max(rank.written, default=0) for rank in ranks]
        assert max(numbers) - min(numbers) <= 1
    settled = min(len(rank.outcomes) for rank in ranks)
    outcomes = [{rank.outcomes[n] for rank in ranks} for n in range(1, settled + 1)]
    assert outcomes == [{len({r.written[n] for r in ranks}) == 1} for n in range(1, settled + 1)]
    assert {True} in outcomes and {False} in outcomes


@pytest.mark.parametrize("outlives", ["the snapshot", "the restart"])
def test_an_earlier_folds_loader_does_not_get_this_folds_state(outlives):
    def make(seed):
        loader = torch.utils.data.DataLoader([0], generator=torch.Generator().manual_seed(seed))
        return loader, Loader(lambda: loader, type(None))

    def surroundings(record, has_earlier):
        around = Surroundings([])
        around._loaders = [make(0)[1], record] if has_earlier else [record]
        return around

    before, record = make(1)
    saved = surroundings(record, outlives == "the snapshot").state()
    after, record = make(2)
    surroundings(record, outlives == "the restart").restore(saved, Restorer())
    assert after.generator.get_state().equal(before.generator.get_state())


def test_a_discarded_loader_is_not_followed_while_it_waits_for_the_collector(monkeypatch):
    monkeypatch.setattr(loaders, "_made", {})
    kept, discarded = torch.utils.data.DataLoader([0]), torch.utils.data.DataLoader([1])
    loaders._note(kept), loaders._note(discarded)
    discarded.cycle = discarded
    del discarded
    assert [record.loader() for record in loaders.in_use()] == [kept]
