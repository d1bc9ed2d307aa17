"""How the nodes of a job meet and part, on loopback."""

import os
import signal
import subprocess
import sys
import threading

import pytest

from tests.helpers import finish, free_port
from tunebook.cli.launch import Launch, launch
from tunebook.core.errors import RunError

# Node 1 is slow to hear that all have finished, as over a busy network.
NODE = """
import sys, time
from torch.distributed.elastic.utils import store
from tunebook.cli.launch import Launch, launch

node, port = map(int, sys.argv[1:])
check_in = store._barrier_nonblocking
store._barrier_nonblocking = lambda **barrier: (check_in(**barrier), time.sleep(2 * node))[0]
sys.exit(launch(Launch(1, 2, node, "127.0.0.1", port), ["--help"]))
"""


def launch_alone(node, seconds, monkeypatch):
    monkeypatch.setenv("TUNEBOOK_JOIN_SECONDS", str(seconds))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    return launch(Launch(1, 3, node, "127.0.0.1", free_port()), ["--help"])


@pytest.mark.parametrize(("node", "reason"), [(0, "missing: NODE_RANK 1, 2"), (1, "node 0 does not answer: .*refused")])
def test_a_node_that_waits_in_vain_says_for_whom(node, reason, monkeypatch):
    with pytest.raises(RunError, match=rf"the 3 node\(s\) did not meet at 127.0.0.1:\d+ \({reason}\)"):
        launch_alone(node, 1, monkeypatch)


@pytest.mark.parametrize("node", [0, 1])
def test_ctrl_c_ends_the_wait(node, monkeypatch):
    monkeypatch.setattr("psutil.Process.children", lambda _: [])  # Those of other tests are not ranks.
    timer = threading.Timer(1, os.kill, [os.getpid(), signal.SIGINT])
    timer.start()
    try:
        with pytest.raises(SystemExit, match="130"):
            launch_alone(node, 24 * 3600, monkeypatch)
    finally:
        timer.cancel()


def test_node_0_stays_until_the_others_have_left():
    port = str(free_port())
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    nodes = [subprocess.Popen([sys.executable, "-c", NODE, node, port], **options) for node in "01"]
    for node in nodes:
        assert "Exception" not in finish(node, timeout=120)
