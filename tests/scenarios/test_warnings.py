"""SIGUSR1, by which a scheduler warns of the time limit, without --signals-to-handle."""

import signal

SCRIPT = """
    import os, signal, sys, time
    import ddpwatch

    told = []
    signal.signal(signal.SIGUSR1, lambda *_: told.append(os.write(1, b"told\\n")))
    os.write(1, b"up\\n")
    while not told:
        ddpwatch.heartbeat()
        time.sleep(0.05)
"""


def test_ranks_that_save_and_fail_are_waited_for_and_not_restarted(launch):
    ending = """
    time.sleep(4 * int(os.environ["RANK"]))  # longer than the grace after a crash
    os.write(1, b"saved\\n")
    sys.exit(1)
    """
    run = launch.torchrun(SCRIPT + ending, "--max-restarts=3")
    run.await_output("up\nup\n")
    run.process.send_signal(signal.SIGUSR1)
    run.finish(128 + signal.SIGUSR1)
    assert sorted(run.stdout.split()) == sorted(["up", "told", "saved"] * 2)
    assert not run.incidents() and not run.processes()


def test_a_script_that_goes_on_is_still_watched(launch):
    run = launch.run(SCRIPT + "    time.sleep(999)", "--hang-timeout=2")
    run.await_output("up\n")
    run.process.send_signal(signal.SIGUSR1)
    assert run.finish(124).stdout == "up\ntold\n"


def test_a_rank_that_only_sleeps_keeps_its_time_to_save(launch):
    script = """
        import os, signal, time
        def save(*_):
            time.sleep(4)
            os.write(1, b"saved\\n")
            os._exit(1)
        signal.signal(signal.SIGTERM, save)
        time.sleep(999)
    """
    run = launch.run(script)
    run.await_event("stall_detected")
    run.process.terminate()
    assert run.finish(143).stdout == "saved\n"
