"""Real servers and their lookalikes, each in threads of this process."""

import contextlib
import linecache
import sys
import textwrap
import threading
import time
import types
from pathlib import Path

import pytest

from ddpwatch.probe import files
from ddpwatch.probe.stacks import source
from ddpwatch.probe.stacks.idle import IdleReader

START = """\
import asyncio, http.server, queue, select, socket, socketserver, threading, time

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        never.wait()

def listen():
    server = socket.create_server(("127.0.0.1", 0))
    undo.append(lambda: server.shutdown(socket.SHUT_RDWR))
    return server

def connect(server):
    client = socket.create_connection(server.getsockname())
    undo.append(client.close)
    return client

def web():
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.handle_error = lambda *_: None
    undo.append(lambda: (setattr(server, "service_actions", None), connect(server.socket).close()))
    return server

def inbox():
    made = queue.Queue()
    undo.append(lambda: made.put(None))
    return made

def update():
    loss.backward()

def block(event):
    event.wait()
    raise SystemExit

def main(rank=0):
"""
BESIDE = "server = start(web().serve_forever)\n"
REQUESTS = {
    "serve_forever": "web().serve_forever()",
    "handle_request": "s = web()\nwhile not never.is_set(): s.handle_request()",
    "an accept loop": "s = listen()\nwhile True:\n  if rank == 0: s.accept()\n  update()",
    "a few accepts": "s = listen()\nfor _ in range(3):\n  (lambda: s.accept())()",
    "select": "s = listen()\nwhile not never.is_set():\n  select.select([s], [], [])",
    "asyncio": """
        loop = asyncio.new_event_loop()
        loop.run_until_complete(loop.create_server(asyncio.Protocol, "127.0.0.1", 0))
        undo.append(lambda: loop.call_soon_threadsafe(loop.stop))
        loop.run_forever()
    """,
    "UDP": """
        s = socketserver.UDPServer(("127.0.0.1", 0), None)
        undo.append(lambda: setattr(s, "service_actions", None))
        s.serve_forever()
    """,
    "a loop with no source": "exec('while True: s.accept()', {'s': listen()})",
    "a kept connection": """
        s = listen(); connect(s); peer, _ = s.accept()
        while peer.recv(1): pass
    """,
    "a queue that a server fills": BESIDE + "q = inbox()\nwhile True: q.get().run()",
    "a join": BESIDE + "server.join()",
    "an event": BESIDE + "never.wait()\ntime.sleep(0)",
    "a logger beside it": """
        def log():
            while not never.wait(60): pass
        start(log); web().serve_forever()
    """,
}
STALLS = {
    "a queue named for requests": "requests = inbox()\nwhile True: requests.get().run()",
    "one accept": "listen().accept()",
    "one accept with no source": "exec('s.accept()', {'s': listen()})",
    "one request": "web().handle_request()",
    "an accept in a step": "s = listen()\nfor step in range(9): s.accept()",
    "an accept in one pass": "s = listen()\nfor i in range(9):\n  if i == 5: s.accept()",
    "a client's read": "c = connect(listen())\nwhile c.recv(1): pass",
    "data from a client": """
        s = listen(); connect(s); peer, _ = s.accept()
        while peer.recv(1): update()
    """,
    "asyncio with no server": """
        loop = asyncio.new_event_loop()
        undo.append(lambda: loop.call_soon_threadsafe(loop.stop))
        loop.run_forever()
    """,
    "a queue": "batches = inbox()\nwhile True: batches.get().run()",
    "batches, beside metrics": BESIDE + "q = inbox()\nwhile True:\n  q.get().run()\n  update()",
    "an event before training": BESIDE + "block(never)\nupdate()",
    "a join of another thread": BESIDE + "start(never.wait).join()",
}
AT_WORK = {
    "a handler": """
        s = web(); connect(s.socket).sendall(b"GET / HTTP/1.0\\r\\n\\r\\n")
        s.serve_forever()
    """,
    "a thread that trains": """
        def loop():
            for step in range(9):
                block(never)
                update()
        start(loop); web().serve_forever()
    """,
}


@pytest.fixture
def read(tmp_path):
    """Runs the body in a thread. Gives the function that stands for it, and what it waits for."""
    undo, never, before = [], threading.Event(), set(threading.enumerate())

    def start(target):
        def quietly():
            with contextlib.suppress(BaseException):
                target()

        thread = threading.Thread(target=quietly, daemon=True)
        thread.start()
        return thread

    def run(body, threads=1):
        path = tmp_path / "serve.py"
        path.write_text(START + textwrap.indent(textwrap.dedent(body).strip(), "    ") + "\n")
        script = types.ModuleType("serve")
        vars(script).update(undo=undo, never=never, start=start)
        exec(compile(path.read_text(), str(path), "exec"), vars(script))
        main, deadline = start(script.main), time.monotonic() + 60
        while not blocked(threads + body.count("start(")):
            assert main.is_alive() and time.monotonic() < deadline
            time.sleep(0.002)
        current = {thread.ident: sys._current_frames()[thread.ident] for thread in started()}
        ident, kind = IdleReader().read(current, main.ident, main.ident)
        return ident == main.ident, kind

    def started():
        return [thread for thread in threading.enumerate() if thread not in before]

    def blocked(count):
        """In a system call that is not a wait for the GIL, which has a timeout of 5 ms."""
        own = started()
        first = [switches(thread) for thread in own]
        time.sleep(0.006)
        return len(own) >= count and all(first) and first == [switches(t) for t in own]

    yield run
    never.set()
    for action in list(undo):
        action()


def switches(thread):
    """Its counts of context switches, if it is asleep."""
    try:
        status = Path(f"/proc/self/task/{thread.native_id}/status").read_text()
    except OSError:  # it is starting
        return None
    return "State:\tS" in status and status.partition("voluntary_ctxt")[2]


@pytest.mark.parametrize("name", REQUESTS)
def test_a_server_waits_for_a_request(read, name):
    assert read(REQUESTS[name]) == (True, "request")


@pytest.mark.parametrize("name", STALLS)
def test_a_script_that_is_blocked_is_not_idle(read, name):
    assert read(STALLS[name]) == (True, "")


@pytest.mark.parametrize("name", AT_WORK)
def test_a_thread_at_work_stands_for_its_server(read, name):
    assert read(AT_WORK[name], threads=1 + (name == "a handler")) == (False, "")


def test_a_file_that_was_edited_at_the_prompt_is_read_again(tmp_path):
    path = tmp_path / "train.py"
    path.write_text("old()\n")
    linecache.cache["<a cell>"] = (0, None, ["cell()\n"], "<a cell>")
    assert files.line(str(path), 1) + files.line("<a cell>", 1) == "old()\ncell()\n"
    path.write_text("new()\n")
    source.forget()
    assert files.line(str(path), 1) + files.line("<a cell>", 1) == "new()\ncell()\n"
