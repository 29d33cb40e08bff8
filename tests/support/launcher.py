"""Starts commands and jobs in a scratch folder."""

import sys
import textwrap
from pathlib import Path

from tests.support.harness import DDPWATCH, Run, free_port

_OWN_MOUNTS = """
import ctypes, os, pathlib
NEW_USERS, NEW_MOUNTS = 0x10000000, 0x00020000
maps = dict(setgroups="deny", uid_map="0 %d 1" % os.getuid(), gid_map="0 %d 1" % os.getgid())
assert ctypes.CDLL(None).unshare(NEW_USERS | NEW_MOUNTS) == 0
for name, value in maps.items():
    pathlib.Path("/proc/self", name).write_text(value)
"""


def mounting(arguments):
    """Returns a fork's prelude, which acts like `unshare -rm` and then runs `mount`."""
    return f"{_OWN_MOUNTS}assert os.system({f'mount {arguments}'!r}) == 0\n"


class Launcher:
    """A script is a Path, or its source."""

    def __init__(self, folder, cold=False, runs=None):
        self.folder, self.cold, self.runs = folder, cold, [] if runs is None else runs

    def within(self, name):
        (self.folder / name).mkdir(exist_ok=True)
        return Launcher(self.folder / name, self.cold, self.runs)

    def command(self, *words, env=None, **popen):
        self.runs.append(Run(self.folder, words, env, **{"cold": self.cold, **popen}))
        return self.runs[-1]

    def ddpwatch(self, *words, **options):
        return self.command(*DDPWATCH, *words, **options)

    def script(self, script, name="train.py"):
        source = script.read_text() if isinstance(script, Path) else textwrap.dedent(script)
        (self.folder / name).write_text(source)
        return self.folder / name

    def torchrun(self, script, *flags, ranks=2, **options):
        static = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        words = [f"--nproc-per-node={ranks}", *static, *flags, self.script(script)]
        return self.ddpwatch("torchrun", *words, **options)

    def job(self, script, *flags, args=(), watched=True, ranks=1, **options):
        """Several ranks run under torchrun, and one as a plain script."""
        words = [self.script(script).name, *args]
        torchrun = [f"--nproc-per-node={ranks}", f"--master-port={free_port()}", *words]
        torchrun.insert(0, "--master-addr=127.0.0.1")
        if watched and ranks > 1:
            return self.ddpwatch("torchrun", *flags, *torchrun, **options)
        if watched:
            return self.ddpwatch(*flags, "run", "--", sys.executable, *words, **options)
        words = ["-m", "torch.distributed.run", *torchrun] if ranks > 1 else words
        return self.command(sys.executable, *words, **options)

    def run(self, script, *flags, env=None, **options):
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), **(env or {})}
        words = [*flags, "run", "--", sys.executable, self.script(script)]
        return self.ddpwatch(*words, env=env, **options)
