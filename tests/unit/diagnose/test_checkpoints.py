import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddpwatch.diagnose.decide.checkpoints import CheckpointHistory
from ddpwatch.model import CheckpointUse, WorkAtRisk

SAVES = [
    CheckpointUse("/cache", 990, 0),
    CheckpointUse("/a", 1040, 40),
    CheckpointUse("/b", 1070, 70),
]


def trained(saves, history=None, steps=100):
    """One step a second, from the time 1000."""
    history = history or CheckpointHistory()
    history.begin_attempt(980)
    for step in range(1, steps + 1):
        history.update(1000 + step, step, [save for save in saves if save.progress <= step])
    return history


def test_the_work_since_the_last_checkpoint_is_at_risk():
    assert trained(SAVES).at_risk(1110) == WorkAtRisk(30, 30.0, "/b", 40.0)
    assert trained(SAVES[:1]).at_risk(1110) == WorkAtRisk(100, 100.0)
    assert trained([], steps=0).at_risk(1110) is None


def test_the_work_at_risk_never_took_longer_than_its_attempt():
    history = CheckpointHistory()
    history.begin_attempt(1000)
    history.update(1002, 5, [])  # five quick steps, and then a pause
    history.update(1011, 6, [])
    assert history.at_risk(1015) == WorkAtRisk(6, 11.0)


@pytest.mark.parametrize(
    ("saves", "loads", "restored", "warns_of", "redone_s"),
    [
        (SAVES, [("/b", 1070)], False, False, 30),
        (SAVES, [("/a", 1040)], False, False, 60),
        (SAVES, [("/renamed", 1071)], False, False, 30),
        (SAVES, [], True, False, 30),
        (SAVES, [("/cache", 990), ("/pretrained", 5)], False, "/b", 100),
        ([], [], False, None, 100),
        ([], [("/saved by another node", 1050)], False, False, 0),
        ([], [], True, False, 0),
    ],
)
def test_a_restart_is_judged_by_what_it_loads(saves, loads, restored, warns_of, redone_s):
    history = trained(saves)
    history.begin_attempt(1200)
    assert history.paths_at_risk == [save.path for save in saves[1:]]
    event = history.resolve([CheckpointUse(*load) for load in loads], restored=restored)
    assert (event.fields["path"] if event else False) == warns_of
    assert (history.redone_s, history.paths_at_risk) == (redone_s, [])


def test_an_attempt_that_never_trained_changes_nothing():
    history = trained([], trained(SAVES), steps=0)
    history.begin_attempt(1300)
    assert history.resolve([], restored=False).fields["path"] == "/b"
    assert not trained([], steps=0).unresolved


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30), st.integers(-5, 40)), max_size=4))
def test_no_more_is_done_again_than_was_done(attempts):
    history, done = CheckpointHistory(), 0
    for steps, saved, lost in attempts:
        before = history.redone_s
        trained([CheckpointUse("/a", 1000 + saved, saved)], history, steps)
        if steps and history.unresolved:
            history.resolve_by_rescue(lost) if lost % 2 else history.resolve([], restored=False)
        assert before <= history.redone_s <= done
        done += steps
