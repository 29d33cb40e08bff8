"""A prompt or a server outlasts every limit, and a hang in its work is still ended."""

import socket
import sys

import pytest

from tests.support.idle import stays_idle
from tests.support.jobs import blame, ended, job, marked

LIMITS = ("--hang-timeout=4", "--max-stall=6")
IDLE_S = 7
START = """\
import ddpwatch, socket, threading

def hang(*_):
    ddpwatch.heartbeat()
    threading.Event().wait()  # here

listener = socket.create_server(("127.0.0.1", 0))
ddpwatch.heartbeat()
print("port", listener.getsockname()[1], flush=True)
"""
SERVERS = {
    "accept": "while True:\n    listener.accept()\n    hang()",
    "http.server": """
import http.server
server = http.server.ThreadingHTTPServer(None, hang, bind_and_activate=False)
server.socket = listener
server.serve_forever()
""",
    "asyncio": """
import asyncio
async def main():
    await (await asyncio.start_server(hang, sock=listener)).serve_forever()
asyncio.run(main())
""",
}
PROMPTS = {"-i": (["-i"], ""), "interact": ([], "import code; code.interact(local=globals())")}
RANKS = """
    import socket
    listener = socket.create_server(("127.0.0.1", 0))
    request = torch.zeros(1)
    if RANK == 0:
        say(f"port {listener.getsockname()[1]}")
    while True:
        if RANK == 0:
            request[0] = int(listener.accept()[0].recv(1))
        dist.broadcast(request, 0)
        if request.item() and RANK == 1:
            threading.Event().wait()  # here
        train(1)
        say("served")
"""


def ask(run, data=b""):
    with socket.create_connection(("127.0.0.1", int(run.await_output(r"port (\d+)")[1]))) as client:
        client.sendall(data)


def test_servers_and_prompts_are_idle_until_their_work_hangs(launch):
    servers = [launch.within(n).run(START + body, *LIMITS) for n, body in SERVERS.items()]
    prompts = []
    for name, (flags, body) in PROMPTS.items():
        own = launch.within(name)
        words = [sys.executable, *flags, own.script(START + body)]
        prompts.append(own.ddpwatch(*LIMITS, "run", "--", *words))
    for runs, waits_for in ((servers, "a request"), (prompts, "its user")):
        for run in runs:
            stays_idle(run.folder, IDLE_S, waits_for, so_far=True)
    for run in servers:
        ask(run)
    for run in prompts:
        run.type("hang()\n")
    for run in servers + prompts:
        verdict = ended(run, 124)
        assert blame(verdict) == ("silent", "holdout_blocked", [0])
        assert marked(verdict)
        assert not run.events("job_paused") + run.events("stall_detected")
        (last,), (summary,) = run.events("job_finished"), run.events("job_summary")
        assert 4 <= verdict["stalled_s"] < last["duration_s"] - summary["paused_s"]


def serve_then_hang(first, runs):
    first.await_output("port")
    for run in runs:
        stays_idle(run.folder, IDLE_S, "a request")
    ask(first, b"0")
    first.await_output("served")
    ask(first, b"1")
    verdict = ended(first, 124)
    assert blame(verdict) == ("silent", "holdout_blocked", [1])
    assert marked(verdict)
    assert len(first.incidents()) == 1


def test_ranks_that_wait_in_a_broadcast_for_the_next_request(launch):
    run = launch.torchrun(job(RANKS), LIMITS[0])
    serve_then_hang(run, [run])


def test_ranks_on_other_nodes_that_wait_for_the_next_request(loopback):
    runs = loopback.torchrun(job(RANKS), LIMITS[0], nodes=2)
    serve_then_hang(runs[0], runs)


@pytest.mark.parametrize(
    "wait",
    ["code.interact()", "socketserver.TCPServer(('127.0.0.1', 0), None).serve_forever()"],
    ids=["prompt", "server"],
)
def test_a_rank_that_holds_up_training_is_not_idle(launch, wait):
    body = f"import code, socketserver\nif RANK == 0:\n    {wait}  # here\ntrain(1)"
    verdict = ended(launch.torchrun(job(body), LIMITS[0]), 124)
    assert blame(verdict) == ("silent", "holdout_blocked", [0])
    assert marked(verdict)
