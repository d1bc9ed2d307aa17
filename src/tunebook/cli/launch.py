"""Starts a node's ranks through torchrun, and passes on signals and the exit status."""

import contextlib
import logging
import os
import socket
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import psutil

from tunebook.cli.rendezvous import all_nodes_present
from tunebook.console import report
from tunebook.core.device import device_count, resolve_device
from tunebook.core.errors import InputError, RunError, log
from tunebook.environment import launched_as_rank, usable_cores
from tunebook.signals import STOP_SIGNALS, handling_stop_signals

DEFAULT_PORT = 29500
JOIN_SECONDS = 7200  # Another node may still be installing.


@dataclass(frozen=True)
class Launch:
    processes: int
    nodes: int
    node_rank: int
    master_address: str | None
    master_port: int | None

    @property
    def world_size(self) -> int:
        return self.processes * self.nodes


def _integer(*names: str, minimum: int = 1) -> int | None:
    """The value of the first of these environment variables that is set."""
    for name in names:
        if value := os.environ.get(name):
            if not value.isdecimal() or int(value) < minimum:
                raise InputError(f"{name} must be a whole number of at least {minimum}, not {value!r}")
            return int(value)
    return None


def _master_address() -> str | None:
    return os.environ.get("MASTER_ADDR") or os.environ.get("VC_WORKER_HOSTS", "").partition(",")[0] or None


def adopt_modelarts_rank() -> None:
    """ModelArts' Ascend preset starts one process per card itself. This one then joins as a rank, without torchrun."""
    given = {"RANK": "RANK_ID", "WORLD_SIZE": "RANK_SIZE", "LOCAL_RANK": "ASCEND_DEVICE_ID"}
    if not (launched_as_rank() or "NPROC_PER_NODE" in os.environ) and all(
        name in os.environ for name in given.values()
    ):
        os.environ.update({ours: os.environ[theirs] for ours, theirs in given.items()})
        os.environ["MASTER_ADDR"] = _master_address() or "127.0.0.1"
        os.environ.setdefault("MASTER_PORT", str(DEFAULT_PORT))


def plan_launch(requested_device: str | None) -> Launch:
    """From torchrun's usual variables, else ModelArts', else every visible accelerator on one node."""
    one_device_named = ":" in (requested_device or "")
    visible = 1 if one_device_named else device_count(resolve_device(requested_device).type)
    launch = Launch(
        processes=_integer("NPROC_PER_NODE", "NPUS_PER_NODE") or _integer("MA_NUM_GPUS", minimum=0) or visible,
        nodes=_integer("NNODES", "MA_NUM_HOSTS") or 1,
        node_rank=_integer("NODE_RANK", "VC_TASK_INDEX", minimum=0) or 0,
        master_address=_master_address(),
        master_port=_integer("MASTER_PORT"),
    )
    last_device = resolve_device(requested_device, local_rank=launch.processes - 1)
    if one_device_named and launch.processes > 1 and last_device.type != "cpu":
        raise InputError(f"--device {requested_device} would put {launch.processes} ranks on one device")
    if launch.node_rank >= launch.nodes:
        raise InputError(f"NODE_RANK={launch.node_rank} does not exist with NNODES={launch.nodes}")
    if launch.nodes > 1 and not launch.master_address:
        raise InputError(f"NNODES={launch.nodes} needs MASTER_ADDR, the address of node 0")
    return launch


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _forward_to_ranks(number: int) -> None:
    ranks = psutil.Process().children()
    if not ranks:
        sys.exit(128 + number)
    for rank in ranks:
        with contextlib.suppress(psutil.NoSuchProcess):
            rank.send_signal(number)


def _leave_stop_signals_to_us() -> list[str]:
    """Returns flags for torchrun, whose own handler kills the ranks after 30 seconds: too soon for a large save."""
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing import api

    if torchrun.get_args_parser().get_default("signals_to_handle"):
        return ["--signals-to-handle=SIGQUIT"]
    # torch 2.9 has no such flag.
    stop = api._terminate_process_handler
    api._terminate_process_handler = lambda signum, frame: (
        _forward_to_ranks(signum) if signum in STOP_SIGNALS else stop(signum, frame)
    )
    return []


@handling_stop_signals(_forward_to_ranks)
def launch(layout: Launch, arguments: Sequence[str]) -> int:
    """Runs `tunebook` with these arguments on each of this node's ranks."""
    from torch.distributed import DistError
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    cores = usable_cores()
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, min(8, cores // layout.processes))))
    # The ranks explain their own failures; torchrun would bury that under its report.
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    address = layout.master_address or "127.0.0.1"
    port = layout.master_port or (_free_port() if layout.nodes == 1 else DEFAULT_PORT)
    seconds = _integer("TUNEBOOK_JOIN_SECONDS") or JOIN_SECONDS
    if layout.nodes > 1:
        log.info("waiting up to %d s for all %d nodes to join at %s:%d", seconds, layout.nodes, address, port)
    try:
        with all_nodes_present(layout.nodes, layout.node_rank, address, port, seconds):
            torchrun.main(
                [
                    f"--nproc-per-node={layout.processes}",
                    f"--nnodes={layout.nodes}",
                    f"--node-rank={layout.node_rank}",
                    f"--master-addr={address}",
                    f"--master-port={port}",
                    f"--rdzv-conf=timeout={seconds}",
                    *_leave_stop_signals_to_us(),
                    "--no-python",
                    "--",
                    *(sys.executable, "-P", "-m", "tunebook", *arguments),
                ]
            )
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode > 0:
            return failure.exitcode
        report(f"error: rank {rank} was killed by {failure.signal_name()}")
        return 128 - failure.exitcode
    except SignalException as error:
        return 128 + error.sigval
    except (DistError, TimeoutError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise RunError(
            f"the {layout.nodes} node(s) did not meet at {address}:{port} ({reason}). Check MASTER_ADDR, MASTER_PORT, "
            "NNODES and NODE_RANK on each, and the firewall. TUNEBOOK_JOIN_SECONDS sets how long they wait"
        ) from None
    return 0
