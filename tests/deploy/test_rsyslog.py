"""A real rsyslog, which parses the RFC 5424 header and then the JSON."""

import json
import os
import shutil
import socket

import pytest

from tests.support.harness import free_port, wait_for
from tests.support.jobs import ended, job

RSYSLOGD = shutil.which("rsyslogd", path=f"{os.environ['PATH']}:/usr/sbin")
pytestmark = pytest.mark.skipif(not RSYSLOGD, reason="rsyslogd is missing; apt install rsyslog")

# The size limit of a message is left at its default.
CONFIG = """
global(workDirectory="{folder}")
module(load="imtcp") module(load="imudp") module(load="mmjsonparse")
template(name="parsed" type="string" string="{fields} %$!all-json%\\n")
template(name="raw" type="string" string="%rawmsg%\\n")
template(name="file" type="string" string="{folder}/%inputname%.log")
ruleset(name="syslog") {{
    action(type="mmjsonparse" cookie="")
    action(type="omfile" dynaFile="file" template="parsed")
}}
ruleset(name="lines") {{ action(type="omfile" file="{folder}/lines.log" template="raw") }}
input(type="imudp" address="127.0.0.1" port="{syslog}" ruleset="syslog")
input(type="imtcp" address="127.0.0.1" port="{syslog}" ruleset="syslog")
input(type="imtcp" address="127.0.0.1" port="{lines}" ruleset="lines")
"""
FIELDS = (
    "%parsesuccess% %protocol-version% %syslogseverity-text% %timereported:::date-rfc3339%"
    " %hostname% %app-name% %msgid%"
)


class Rsyslog:
    def __init__(self, launch):
        self._launch, self._folder = launch, launch.folder
        self.syslog, self.lines = free_port(), free_port()
        config = CONFIG.format(
            folder=self._folder, fields=FIELDS, syslog=self.syslog, lines=self.lines
        )
        (self._folder / "rsyslog.conf").write_text(config)

    def start(self):
        files = ("-f", self._folder / "rsyslog.conf", "-i", self._folder / "rsyslog.pid")
        self._run = self._launch.command(RSYSLOGD, "-n", *files)
        wait_for(self._listening)

    def _listening(self):
        assert self._run.process.poll() is None, self._run.stderr
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.lines)) == 0

    def stop(self):
        self._run.process.terminate()
        self._run.finish(0)

    def _read(self, name):
        path = self._folder / f"{name}.log"
        return path.read_text().split("\n")[:-1] if path.exists() else []

    def _parsed(self, name):
        for line in self._read(name):
            *header, body = line.split(" ", 7)
            event = json.loads(body)
            severity = {"error": "err"}.get(event["level"], event["level"])
            origin = [event["timestamp"], event["node"], "ddpwatch", event["event"]]
            assert header == ["OK", "1", severity, *origin]
            yield event

    def received(self):
        lines = list(map(json.loads, self._read("lines")))
        return [list(self._parsed("imtcp")), list(self._parsed("imudp")), lines]

    def await_all(self, run):
        wait_for(lambda: all(len(got) >= len(run.events()) for got in self.received()))
        assert self.received() == 3 * [run.events()]


def hang_on_a_word(launch, rsyslog, *flags):
    script = job("""
        while not os.path.exists("hang"):
            compute(0.02)
        dist.barrier() if RANK == 1 else train(1)
    """)
    return launch.torchrun(
        script,
        f"--log-to=syslog+tcp://127.0.0.1:{rsyslog.syslog}",
        f"--log-to=syslog+udp://127.0.0.1:{rsyslog.syslog}",
        f"--log-to=tcp://127.0.0.1:{rsyslog.lines}",
        *flags,
        ranks=3,
    )


def test_every_event_of_a_hung_job_across_a_restart_of_rsyslog(launch):
    rsyslog = Rsyslog(launch)
    rsyslog.start()
    run = hang_on_a_word(launch, rsyslog)
    run.await_output("trained")
    wait_for(lambda: rsyslog.received() == 3 * [run.events()])
    rsyslog.stop()
    rsyslog.start()
    (launch.folder / "hang").touch()
    assert ended(run, 124)["culprits"] == [1]
    rsyslog.await_all(run)
    assert run.events("hang_detected")
    assert not run.events("events_dropped")


def test_a_verdict_waits_for_an_rsyslog_that_is_down(launch):
    rsyslog = Rsyslog(launch)
    rsyslog.start()
    run = hang_on_a_word(launch, rsyslog, "--on-hang=report")
    run.await_output("trained")
    wait_for(lambda: rsyslog.received() == 3 * [run.events()])
    rsyslog.stop()
    (launch.folder / "hang").touch()
    run.await_event("hang_detected")
    wait_for(lambda: len(run.events("collector_unreachable")) == 3)
    rsyslog.start()
    wait_for(lambda: rsyslog.received() == 3 * [run.events()])
    run.process.terminate()
    run.finish(143)
    rsyslog.await_all(run)
    assert len(run.events("collector_unreachable")) == 3
