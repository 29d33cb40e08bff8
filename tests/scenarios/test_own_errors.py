"""An exception anywhere in ddpwatch's loop costs the job nothing, and is logged once."""

import contextlib
import http.client
import signal
import sys

import pytest

from tests.support.harness import free_port, wait_for

# The real command, in which one function raises for as long as the file `broken` exists.
BROKEN = """
import os, pkgutil, sys
from ddpwatch.cli import main

owner, name = sys.argv.pop(1).rsplit(".", 1)
owner = pkgutil.resolve_name(f"ddpwatch.{owner}")
sound = getattr(owner, name)

def broken(*args, **kwargs):
    if os.path.exists("broken"):
        with open("raised", "a") as count:
            count.write(".")
        raise RuntimeError("a bug")
    return sound(*args, **kwargs)

setattr(owner, name, broken)
main()
"""
# It needs no torch. It beats until the file `exit-ATTEMPT` tells it how to end.
TRAINER = """
    import os, signal, sys, time, ddpwatch
    signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"warned"))
    order = f"exit-{ddpwatch.attempt()}"
    print("training", ddpwatch.attempt(), flush=True)
    while not os.path.lexists(order):
        ddpwatch.heartbeat()
        time.sleep(0.05)
    if os.readlink(order) == "hang":
        time.sleep(600)
    sys.exit(int(os.readlink(order)))
"""
POLLING = "jobs.command.CommandJob.poll"
OBSERVING = "observe.observer.Observer.sample"
JUDGING = "diagnose.decide.stall.Stall.due"
CHORES = "watchdog.gpu_watch.GpuWatch.check"
SHOWING = "report.status.publisher.StatusPublisher.show"
REPORTING = "report.incidents.reporter.Reporter.report"


def start(launch, function, *flags):
    words = [function, *flags, "run", "--", sys.executable, launch.script(TRAINER)]
    run = launch.command(sys.executable, "-c", BROKEN, *words)
    run.await_output("training 0")
    return run


def sabotage(run, times=0):
    (run.folder / "broken").touch()
    count = run.folder / "raised"
    wait_for(lambda: not times or (count.exists() and count.stat().st_size >= times))


def tell(run, how, attempt=0):
    (run.folder / f"exit-{attempt}").symlink_to(str(how))


def succeeded(run, errors=1):
    run.finish(0)
    assert ["a bug" in event["message"] for event in run.events("watchdog_error")] == [
        True
    ] * errors
    assert "Traceback" not in run.stderr
    assert not run.processes()


@pytest.mark.parametrize("function", [POLLING, OBSERVING, JUDGING, CHORES, SHOWING])
def test_training_goes_on_and_gets_its_signals(launch, function):
    run = start(launch, function)
    sabotage(run, times=2)
    run.process.send_signal(signal.SIGUSR1)
    run.await_output("warned")
    tell(run, 0)
    succeeded(run)
    assert not run.incidents()


def test_an_error_in_closing_keeps_the_exit_code(launch):
    run = start(launch, "report.status.publisher.StatusPublisher.close")
    sabotage(run)
    tell(run, 0)
    succeeded(run)


def test_a_job_succeeds_though_nothing_can_be_logged(launch):
    run = start(launch, "report.events.log.EventLog.emit")
    sabotage(run)
    tell(run, 0)
    assert not run.finish(0).events("job_finished")


@pytest.mark.parametrize(
    ("function", "how"),
    [
        *((function, "hang") for function in (CHORES, SHOWING, REPORTING)),
        *(
            (function, 3)
            for function in (OBSERVING, REPORTING, "watchdog.shutdown.Shutdown.await_writes")
        ),
    ],
)
def test_a_failure_still_gets_its_one_restart(launch, function, how):
    run = start(launch, function, "--hang-timeout=2", "--max-restarts=1")
    sabotage(run)
    tell(run, 0, attempt=1)
    tell(run, how)
    succeeded(run)
    assert "training 1" in run.stdout


@pytest.mark.parametrize("function", [POLLING, OBSERVING])
def test_a_crash_is_still_a_failure(launch, function):
    run = start(launch, function)
    sabotage(run, times=1)
    tell(run, 3)
    run.finish(1)


def test_the_watch_resumes_when_the_error_passes(launch):
    run = start(launch, OBSERVING, "--hang-timeout=2")
    sabotage(run, times=2)
    (run.folder / "broken").unlink()
    tell(run, "hang")
    assert run.finish(124).verdict["culprits"] == [0]


def start_two(loopback, function):
    words = [sys.executable, "-c", BROKEN, function, "torchrun", "--max-restarts=1"]
    runs = [loopback.start(n, *words, *loopback.static(n, 2), script=TRAINER) for n in range(2)]
    for run in runs:
        run.await_output("training 0")
    return runs


@pytest.mark.parametrize(
    ("function", "node"),
    [
        ("watchdog.multinode.monitor.ClusterMonitor.diagnose", 0),
        (OBSERVING, 1),
        ("cluster.client.ClusterClient.post", 1),
    ],
)
def test_a_node_with_an_error_may_finish_first(loopback, function, node):
    runs = start_two(loopback, function)
    faulty, sound = runs[node], runs[1 - node]
    sabotage(faulty, times=1)
    tell(faulty, 0)
    sabotage(faulty, times=20)
    tell(sound, 0)
    succeeded(faulty)
    succeeded(sound, errors=0)
    assert not sound.incidents()


def test_a_node_with_an_error_restarts_with_the_others(loopback):
    runs = sound, faulty = start_two(
        loopback, "watchdog.multinode.monitor.ClusterMonitor._stored_result"
    )
    sabotage(faulty, times=1)
    for run in runs:
        tell(run, 0, attempt=1)
    tell(sound, 3)
    succeeded(faulty)
    succeeded(sound, errors=0)
    assert all("training 1" in run.stdout for run in runs)


def test_healthz_fails_while_every_tick_does(launch):
    port = free_port()
    run = start(launch, OBSERVING, f"--metrics=127.0.0.1:{port}")

    def status():
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as server:
            server.request("GET", "/healthz")
            return server.getresponse().status

    assert status() == 200
    sabotage(run)
    wait_for(lambda: status() == 503)
    (run.folder / "broken").unlink()
    wait_for(lambda: status() == 200)
