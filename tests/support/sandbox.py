"""A private machine for servers: its own loopback, host name, mounts and processes."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.support.harness import files_under, wait_for

_SPACES = ("--net", "--uts", "--pid", "--mount")


def require(*programs):
    if missing := [name for name in programs if not shutil.which(name)]:
        pytest.skip(f"needs {', '.join(missing)} on PATH")


def output_of(*words, check=True, timeout=600, **options):
    done = subprocess.run(
        [str(word) for word in words], capture_output=True, text=True, timeout=timeout, **options
    )
    assert not (check and done.returncode), f"{words}:\n{done.stdout[-4000:]}{done.stderr[-4000:]}"
    return done.stdout


def events_under(folder, name):
    logs = files_under(folder, "events*.jsonl")
    whole_lines = (line for log in logs for line in log.read_text().split("\n")[:-1])
    return [event for event in map(json.loads, whole_lines) if event["event"] == name]


class Sandbox:
    """Nothing in it reaches the network, any port is free, and closing it ends all it holds."""

    def __init__(self, folder, env=None):
        require("unshare", "nsenter", "ip", "catatonit")
        if os.geteuid() or subprocess.run(["unshare", *_SPACES, "--fork", "true"]).returncode:
            pytest.skip("needs root, with the right to make namespaces")
        self.folder, self._servers = Path(folder), []
        self.env = {k: v for k, v in os.environ.items() if not k.startswith("DDPWATCH_")}
        self.env["DDPWATCH_CONFIG"] = "off"
        self.env.update({name: str(value) for name, value in (env or {}).items()})
        # It lives as long as our end of the pipe, so it outlasts a Ctrl+C but not this process.
        self._holder = subprocess.Popen(
            ["unshare", *_SPACES, "--mount-proc", "--kill-child", "catatonit", "cat"],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        holder = psutil.Process(self._holder.pid)
        (self._init,) = wait_for(lambda: [p for p in holder.children() if p.name() != "unshare"])
        self.run("ip", "link", "set", "lo", "up")
        self.run("ip", "addr", "add", "127.0.0.2/8", "dev", "lo")  # or no name would resolve

    def command(self, *words):
        enter = ["nsenter", f"--target={self._init.pid}", *_SPACES]
        return [*enter, "env", f"--chdir={self.folder}", *map(str, words)]

    def run(self, *words, **options):
        return output_of(*self.command(*words), env=self.env, **options)

    def serve(self, name, *words):
        with (self.folder / f"{name}.log").open("ab") as log:
            self._servers.append(
                subprocess.Popen(self.command(*words), env=self.env, stdout=log, stderr=log)
            )

    def name_hosts(self, addresses):
        lines = [f"{address} {name}\n" for name, address in addresses.items()]
        (self.folder / "hosts").write_text("127.0.0.1 localhost\n" + "".join(lines))
        self.run("mount", "--bind", "hosts", "/etc/hosts")

    def close(self):
        self._holder.stdin.close()
        for process in (*self._servers, self._holder):
            process.wait(60)
