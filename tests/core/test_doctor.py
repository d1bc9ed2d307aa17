"""`tunebook doctor`, on one process, on several, and on two nodes in network namespaces of their own."""

import os
import re
import subprocess
import sys
from importlib.metadata import version

import pytest

from tests.helpers import finish, free_port
from tunebook.cli.command import doctor
from tunebook.cli.doctor import trials
from tunebook.training.step import TrainStep

DOCTOR = [sys.executable, "-m", "tunebook", "doctor", "--device", "cpu"]
# Node 0 knows itself by a loopback address, as a host often knows its own name. Node 1 starts late.
TWO_NODES = """
set -e
unshare --net sleep 600 & other=$!
trap 'kill $other' EXIT
until [ "$(readlink /proc/$other/ns/net)" != "$(readlink /proc/$$/ns/net)" ]; do sleep 0.1; done
there="nsenter --target $other --net"
ip link add near type veth peer name far netns $other
ip link set lo up; ip address add 10.9.0.1/24 dev near; ip link set near up
$there ip link set lo up; $there ip address add 10.9.0.2/24 dev far; $there ip link set far up
NODE_RANK=0 MASTER_ADDR=127.0.1.1 "$@" & first=$!
sleep 2
mkdir -p "$SECOND_FOLDER"; cd "$SECOND_FOLDER"
NODE_RANK=1 MASTER_ADDR=10.9.0.1 $there "$@" > /dev/null
wait $first
"""


def start(command, folder, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "GLOO_SOCKET_IFNAME"}
    environment |= {name: str(value) for name, value in variables.items()}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, env=environment, cwd=folder, **options)


@pytest.fixture
def two_nodes():
    probe = "unshare --map-root-user --net sh -c 'nsenter --version && ip link add near type veth peer name far'"
    if subprocess.run(probe, shell=True, capture_output=True, check=False).returncode:
        pytest.skip("this host cannot make network namespaces")
    return ["unshare", "--map-root-user", "--net", "bash", "-c", TWO_NODES, "nodes"]


def block(printed):
    return printed.split("```")[1]


def test_it_ends_with_a_block_for_a_bug_report(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "a-secret")
    assert doctor(["--device", "cpu", "--save", str(tmp_path), "--recipes"]) == 0
    printed = capsys.readouterr().out
    assert printed.count(" ok ") == 8 and "FAILED" not in printed and "a-secret" not in printed
    assert re.search(rf"^transformers +{version('transformers')}$", block(printed), re.MULTILINE)
    assert printed.endswith("all passed\n```\n") and block(printed)[1:] == (tmp_path / "doctor.txt").read_text()
    assert [path.name for path in tmp_path.iterdir()] == ["doctor.txt"]


def test_it_passes_on_an_accelerator(accelerator, capsys, tmp_path):
    assert doctor(["--device", f"{accelerator}:0", "--save", str(tmp_path)]) == 0, capsys.readouterr()


def test_it_finds_a_job_that_trains_differently(capsys, tmp_path, monkeypatch):
    accumulate = TrainStep._accumulate

    def losing_a_tenth(self, *arguments):
        total = accumulate(self, *arguments)
        for weight in (weight for weight in self.model.parameters() if weight.grad is not None):
            weight.grad *= 0.9
        return total

    monkeypatch.setattr(TrainStep, "_accumulate", losing_a_tenth)
    assert doctor(["--device", "cpu", "--save", str(tmp_path), "--recipes", "luke_squad"]) == 1
    assert f"FAILED: float32: over {trials.STEPS} steps" in (found := block(capsys.readouterr().out))
    assert "gradient norm 1.0e-01 off" in found


def test_two_nodes_find_their_interfaces(two_nodes, tmp_path):
    command = [*two_nodes, *DOCTOR, "--no-shared-folder", "--recipes", "luke_squad"]
    found = block(finish(start(command, tmp_path, NNODES=2, SECOND_FOLDER=tmp_path / "elsewhere"), timeout=300))
    assert "near (first on node 0); far (first on node 1)" in found and re.search(r"links across +2, median", found)
    assert "Node 1 does not share it" in found and "not tried" in found


@pytest.mark.scale
def test_two_nodes_train_every_tiny_model_as_one_process_does(two_nodes, tmp_path):
    command = [*two_nodes, *DOCTOR, "--shard-size", "4", "--ep-size", "2"]
    found = block(finish(start(command, tmp_path, NNODES=2, NPROC_PER_NODE=2, SECOND_FOLDER=tmp_path)))
    print(found)
    assert re.search(r"links in a node +4,.*\nlinks across +8,", found) and "FAILED" not in found
    assert found.count("off the CPU's") == 5 and found.count("--ep-size=2") == 2


@pytest.mark.scale
def test_a_job_that_dies_still_leaves_the_block(tmp_path):
    command = [*DOCTOR, "--recipes", "glm4v_moe", "--ep-size", "3"]
    printed = finish(start(command, tmp_path, NPROC_PER_NODE=2), status=2)
    assert "--ep-size" in printed and "links in a node" in block(printed)


@pytest.mark.scale
def test_a_node_that_never_comes_gets_one_line(tmp_path):
    variables = {"NNODES": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "TUNEBOOK_JOIN_SECONDS": 1}
    assert "error: the 2 node(s) did not meet at" in finish(start(DOCTOR, tmp_path, **variables), status=1)
