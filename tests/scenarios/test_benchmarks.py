"""The cluster benchmark drives the leader's internals, so a change to those can break it."""

import json
import sys

from tests.support.harness import ROOT


def test_the_cluster_benchmark_reaches_its_verdict(launch):
    run = launch.command(sys.executable, ROOT / "benchmarks/cluster.py", "--one", "16").finish(0)
    assert "rank 13 called barrier" in run.stderr
    assert json.loads(run.stdout)["printed verdict (lines)"] > 0
