"""Trainer and Lightning recover with no change to the script."""

import contextlib
import csv
import re

import pytest

from tests.support.rescued import (
    FAULTS,
    first_step,
    own_events,
    results,
    start,
    steps,
    steps_done_again,
)
from tests.support.servers import Http
from tests.support.trainers import CALLBACKS, LIGHTNING, MODULES, TRAINER, files_in, scalars_in

SCRIPTS = {"Trainer": TRAINER, "Lightning": LIGHTNING}
both = pytest.mark.parametrize("library", SCRIPTS)


def train(launch, library, *flags, ranks=2, source=None, **options):
    source = source or SCRIPTS[library]
    return start(launch, source, *flags, ranks=ranks, modules=MODULES, **options)


def calm(launch, library, **options):
    return train(launch.within("calm"), library, watched=False, **options).finish(0)


def assert_same(run, expected):
    """The weights, the logged values, and the output folder are those of a run with no fault."""
    assert results(run) == results(expected) != []
    assert files_in(run.folder / "out") == files_in(expected.folder / "out")
    assert scalars_in(run.folder / "out") == scalars_in(expected.folder / "out")
    names = ("adapter_skipped", "rescue_failed", "restart_from_scratch", "checkpoint_kept")
    assert own_events(run, *names, "probe_error", "watchdog_error") == []
    assert not list(run.folder.rglob("*.rank0.json"))


@both
def test_a_restart_goes_on_from_the_newest_checkpoint_of_this_run(launch, library):
    env = {"SAVE_STEPS": 7, "EPOCHS": 3}
    run = train(launch, library, "--max-restarts=2", faults="kill!:1@10 raise!:0@30", env=env)
    assert_same(run.finish(0), calm(launch, library, env=env))
    assert steps(run, "rescue_loaded") == [7, 28]


def test_lightning_goes_on_from_the_end_of_an_epoch(launch):
    env = {"EPOCHS": 3, "WORKERS": 1}
    run = train(launch, "Lightning", "--max-restarts=1", faults="kill!:1@23", env=env).finish(0)
    assert_same(run, calm(launch, "Lightning", env=env))
    assert steps(run, "rescue_loaded") == [20]


@pytest.mark.parametrize("asks", ["", "latest"])
def test_a_checkpoint_that_is_half_written_is_passed_over(launch, asks):
    env = {"SAVE_STEPS": 7, "EPOCHS": 2, "ASKS": asks}
    run = train(launch, "Trainer", "--max-restarts=1", env={**env, "DIES_SAVING": 14}).finish(0)
    assert_same(run, calm(launch, "Trainer", env=env))
    assert steps(run, "rescue_loaded") == [7]


def test_the_scripts_own_choice_and_an_earlier_runs_checkpoints_are_left_alone(launch):
    env = {"SAVE_STEPS": 7, "EPOCHS": 1}
    train(launch, "Trainer", watched=False, env=env).finish(0)
    run = train(launch, "Trainer", "--max-restarts=1", faults="kill!:1@3", env=env).finish(0)
    assert run.stdout.count("rank 0 step 0\n") == 2
    (launch.folder / "fired-0").rmdir()
    env["ASKS"] = "out/checkpoint-7"
    run = train(launch, "Trainer", "--max-restarts=1", faults="kill!:1@16", env=env).finish(0)
    assert run.stdout.count("rank 0 step 7\n") == 2


@both
def test_a_second_call_does_not_take_the_checkpoints_of_the_first(launch, library):
    env = {"SAVE_STEPS": 7, "EPOCHS": 1, "FOLDS": 2}
    run = train(launch, library, "--max-restarts=1", faults="kill!:1@1010", env=env).finish(0)
    assert results(run) == results(calm(launch, library, env=env))
    assert run.stdout.count("rank 0 step 1000\n") == 1 and run.stdout.count("step 1007\n") == 4


@both
def test_with_rescue_neither_a_fault_nor_a_preemption_changes_anything(launch, library):
    env = {"EPOCHS": 20, "SAVE_STEPS": 330, "WORKERS": int(library == "Lightning")}
    flags, faults = ("--rescue=kept", "--max-restarts=1"), "preempt!:0@25 kill:1"
    first = train(launch, library, *flags, faults=faults, env=env).finish(143)
    last = train(launch, library, *flags, faults=faults, env=env).finish(0)
    assert first_step(last) == steps(first, "rescue_kept")[0] > 25
    assert len(own_events(last, "rescue_loaded")) == 2
    # Lightning 2.5 obeys SIGTERM only after one more step.
    assert f"rank 0 step {first_step(last) + 1}\n" not in first.stdout
    assert_same(last, calm(launch, library, env=env))
    assert not list((launch.folder / "kept").iterdir())


def test_lightning_saves_when_only_its_ranks_are_signalled(launch):
    env = {"EPOCHS": 20}
    first = train(launch, "Lightning", "--rescue=kept", ranks=1, faults="term!:0@5", env=env)
    first.process.wait()
    last = train(launch, "Lightning", "--rescue=kept", ranks=1, env=env).finish(0)
    assert first_step(last) > 5 and steps_done_again(first, last) <= 1
    assert results(last) == results(calm(launch, "Lightning", ranks=1, env=env))


def test_a_csv_log_goes_on_in_one_file(launch):
    env = {"SAVE_STEPS": 7, "EPOCHS": 2, "LOGGER": "CSVLogger"}
    run = train(launch, "Lightning", "--max-restarts=1", faults="kill!:1@17", env=env).finish(0)

    def losses(folder):
        (path,) = folder.glob("out/*/*/metrics.csv")
        rows = csv.DictReader(path.read_text().splitlines())
        return [(row["step"], row["loss_step"]) for row in rows if row["loss_step"]]

    assert losses(run.folder) == losses(calm(launch, "Lightning", env=env).folder)


@both
def test_the_callbacks_of_the_last_release_give_the_right_result(launch, library):
    source = SCRIPTS[library].replace("# CALLBACKS", CALLBACKS[library])
    options = {"source": source, "env": {"EPOCHS": 20, "SAVE_STEPS": 900}}
    run = train(launch, library, "--max-restarts=1", faults="kill:1", **options).finish(0)
    assert steps(run, "rescue_loaded")[0] and results(run) == results(
        calm(launch, library, **options)
    )


BREAKS = {
    "unknown version": "import transformers; sys.modules['transformers'].__version__ = '99.0'",
    "failing adapter": "import _ddpwatch_probe.trainers.ledger as it; it.Ledger.begin_own = None",
    "turned off": "",
}


@pytest.mark.parametrize("how", BREAKS)
def test_without_its_adapter_a_script_is_left_as_it_was(launch, how):
    env, source = {"SAVE_STEPS": 7, "EPOCHS": 1}, TRAINER.replace("# CALLBACKS", BREAKS[how])
    flags = ["--max-restarts=1", *["--adapt-trainers=off"] * (how == "turned off")]
    run = train(launch, "Trainer", *flags, source=source, faults="kill!:1@10", env=env).finish(0)
    assert run.stdout.count("rank 0 step 0\n") == 2
    assert len(run.events("adapter_skipped")) == (how != "turned off")
    assert results(run) == results(calm(launch, "Trainer", env=env))


def test_a_script_that_cannot_resume_is_restarted_as_it_would_have_been(launch):
    # In the middle of an epoch, Lightning does not call this hook again.
    hook = "Net.on_train_epoch_start = lambda self: setattr(self, 'made', 1)\n"
    source = LIGHTNING.replace(
        "# CALLBACKS", hook + "Net.on_train_batch_start = lambda s, *_: s.made"
    )
    env = {"SAVE_STEPS": 7, "EPOCHS": 1}
    run = train(
        launch,
        "Lightning",
        "--max-restarts=2",
        source=source,
        ranks=1,
        faults="kill!:0@10",
        env=env,
    )
    assert results(run.finish(0)) == results(calm(launch, "Lightning", ranks=1, env=env))
    assert "could not resume (AttributeError" in run.events("adapter_skipped")[0]["reason"]


def test_under_the_real_launcher_with_a_notice_of_the_preemption(launch):
    launch.script(FAULTS, "faults.py")
    with contextlib.closing(Http()) as server:
        env = {"FAULTS": "preempt!:0@5", "EPOCHS": 20}
        run = launch.torchrun(
            TRAINER, "--rescue=kept", f"--notify=http://{server.address}/", env=env
        ).finish(143)
        (post,) = (each.json for each in server.posts)
    (step,) = steps(run, "rescue_kept")
    assert (post["outcome"], post["saved_step"]) == ("stopped", step)
    assert re.search(f"stopped by a signal with exit code 143; step {step} is saved", post["text"])
