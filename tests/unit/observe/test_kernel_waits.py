"""The parsers of /proc, on lines that kernels write and on any other text."""

import socket
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ddpwatch.observe.waits import descriptors, syscalls
from ddpwatch.probe.stacks.init_args import parse_method

MOUNTS = """\
1 0 254:0 / / rw - ext4 /dev/vda rw
2 1 0:40 / /data rw shared:1 - nfs4 server:/old rw
3 1 0:41 / /data rw shared:2 - nfs4 server:/export rw
4 1 0:42 / /my\\040disk rw - fuse.s3fs s3fs rw
"""


def mount_in(mountinfo, path):
    with tempfile.TemporaryDirectory() as proc:
        Path(proc, "1").mkdir()
        Path(proc, "1/mountinfo").write_text(mountinfo)
        return descriptors.mount(1, path, Path(proc))


@pytest.mark.parametrize(
    ("path", "mount"),
    [
        ("/data/a/b", "/data (nfs4, server:/export)"),
        ("/database", "/ (ext4, /dev/vda)"),
        ("/my disk", "/my disk (fuse.s3fs, s3fs)"),
    ],
)
def test_the_mount_of_a_path(path, mount):
    assert mount_in(MOUNTS, path) == mount


@pytest.mark.parametrize(
    ("operation", "timeout", "hopeless"),
    [(0x80, 0, True), (0x189, 0, True), (0x109, 0, False), (0x189, 0x7F, False), (0x81, 0, False)],
)
def test_only_an_untimed_private_wait_is_a_private_lock(operation, timeout, hopeless):
    for machine, number in (("x86_64", 202), ("aarch64", 98)):
        call = syscalls.parse(f"{number} 0x10 {operation:#x} 0x0 {timeout:#x} 0 0 0x1 0x2", machine)
        assert call.is_private_lock is hopeless


@pytest.mark.parametrize("line", ["running", "-1 0x1 0x2", "", "230 0 0 0 0 0 0 0x1 0x2"])
def test_a_thread_in_no_known_call(line):
    assert syscalls.parse(line, "x86_64") is None


def test_a_listening_socket_is_found():
    with socket.create_server(("127.0.0.1", 0)) as server:
        found = {(s.local, s.state) for s in descriptors.tcp_sockets("self")}
        assert (server.getsockname(), descriptors.LISTENING) in found


def test_an_init_method_loses_its_password():
    assert parse_method("tcp://me:hunter2@[::1]:99?rank=1") == (
        {"method": "tcp", "host": "::1", "port": 99},
        {"rank": "1"},
    )


@settings(max_examples=60)
@given(st.lists(st.sampled_from([*MOUNTS.split(), "\n", "0100007F:0A", "0x1", "tcp://", "\\9"])))
def test_no_text_makes_a_parser_raise(parts):
    for joined in (" ".join(parts), "".join(parts)):
        assert isinstance(mount_in(joined, "/data"), str)
        assert all(found.inode for found in descriptors.parse_tcp(joined))
        assert (call := syscalls.parse(joined, "x86_64")) is None or len(call.arguments) == 6
        assert parse_method(joined)[0]["method"]
