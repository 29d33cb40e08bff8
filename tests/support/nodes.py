"""Several nodes on one machine: on loopback, or each in a network namespace of its own."""

import shutil
import subprocess
import uuid

import pytest

from tests.support import forks
from tests.support.harness import DDPWATCH, free_port

ENTER = """
import ctypes, socket
NEW_NETWORK, NEW_NAME = 0x40000000, 0x04000000
with open("/run/netns/{space}") as space:
    assert ctypes.CDLL(None).setns(space.fileno(), NEW_NETWORK) == 0
assert ctypes.CDLL(None).unshare(NEW_NAME) == 0
socket.sethostname("{host}")
"""


class Loopback:
    """Each node has a folder of its own, so they share no file."""

    def __init__(self, launch):
        self.launch, self.port = launch, free_port()

    def address(self, node):
        return "127.0.0.1"

    def command(self, node, launcher, words, env):
        return launcher.command(*words, env=env)

    def start(self, node, *words, script=None, env=None, host=None):
        launcher = self.launch.within(host or f"node{node}")
        words = [*words, launcher.script(script)] if script else words
        return self.command(node, launcher, list(map(str, words)), env or {})

    def static(self, node, nodes):
        where = [f"--master-addr={self.address(0)}", f"--master-port={self.port}"]
        return [f"--nnodes={nodes}", f"--node-rank={node}", *where]

    def c10d(self, node, nodes, *more):
        settings = ",".join([f"is_host={int(node == 0)}", *more])
        return [
            f"--nnodes={nodes}",
            "--rdzv-backend=c10d",
            f"--rdzv-endpoint={self.address(0)}:{self.port}",
            f"--rdzv-conf={settings}",
            f"--local-addr={self.address(node)}",
        ]

    def torchrun(self, script, *flags, nodes=3, ranks=1, rendezvous="static", env=None):
        return [
            self.start(
                node,
                *DDPWATCH,
                "torchrun",
                f"--nproc-per-node={ranks}",
                *getattr(self, rendezvous)(node, nodes),
                *flags,
                script=script,
                env=env,
            )
            for node in range(nodes)
        ]

    def close(self):
        pass


def _ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


class Namespaces(Loopback):
    """Three hosts on a bridge, which is in a fourth namespace. Nothing leads out of them."""

    def __init__(self, launch):
        super().__init__(launch)
        if not all(map(shutil.which, ("ip", "nft", "unshare"))):
            pytest.skip("needs iproute2, nftables and util-linux")
        self._name, self._made = f"ddpwatch-{uuid.uuid4().hex[:8]}", []
        switch = f"{self._name}-switch"
        try:
            self._add(switch)
            _ip("-n", switch, "link", "add", "bridge", "up", "type", "bridge")
        except subprocess.CalledProcessError as error:
            self.close()
            pytest.skip(f"can't make network namespaces: {error.stderr.decode().strip()}")
        for node in range(3):
            own, port = self._add(f"{self._name}-{node}"), f"port{node}"
            _ip("-n", own, "link", "add", "eth0", "type", "veth", "peer", port, "netns", switch)
            _ip("-n", switch, "link", "set", port, "master", "bridge", "up")
            _ip("-n", own, "address", "add", f"{self.address(node)}/24", "dev", "eth0")
            _ip("-n", own, "link", "set", "eth0", "up")
            _ip("-n", own, "link", "set", "lo", "up")

    def _add(self, name):
        _ip("netns", "add", name)
        self._made.append(name)
        return name

    def address(self, node):
        return f"192.0.2.{node + 1}"

    def command(self, node, launcher, words, env):
        """A host is named after its folder, with `host` for `node`."""
        host = launcher.folder.name.replace("node", "host")
        space = f"{self._name}-{node}"
        env = {"GLOO_SOCKET_IFNAME": "eth0", **env}
        if not launcher.cold and forks.can_fork(words, {"OMP_NUM_THREADS": "1", **env}):
            return launcher.command(*words, env=env, prelude=ENTER.format(space=space, host=host))
        named = ["unshare", "--uts", "sh", "-c", f'hostname {host} && exec "$@"', "sh"]
        return launcher.command("ip", "netns", "exec", space, *named, *words, env=env)

    def _nft(self, node, rules):
        _ip("netns", "exec", f"{self._name}-{node}", "nft", rules)

    def cut(self, node, only=""):
        """Drops what comes in and goes out, as a dead switch does: nobody is told."""
        self._nft(node, "add table inet cut")
        for hook, side in (("input", "iifname"), ("output", "oifname")):
            self._nft(node, f"add chain inet cut {hook} {{ type filter hook {hook} priority 0; }}")
            self._nft(node, f"add rule inet cut {hook} {side} eth0 {only} drop")

    def mend(self, node):
        self._nft(node, "delete table inet cut")

    def close(self):
        for name in self._made:
            _ip("netns", "delete", name)
