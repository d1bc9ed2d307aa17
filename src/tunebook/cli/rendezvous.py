"""How the nodes wait for each other before and after torchrun. Every node's launcher takes part.

They poll, because Python handles no signal inside torch's own waits, and Ctrl-C must end a wait of hours.
"""

import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from torch.distributed import DistError, TCPStore

POLL_SECONDS = 0.2
ANSWER_SECONDS = 30


def _wait_for_node_0(address: str, port: int, deadline: float) -> None:
    while True:
        try:
            socket.create_connection((address, port), timeout=ANSWER_SECONDS).close()
            return
        except OSError as error:
            if time.monotonic() > deadline:
                raise TimeoutError(f"node 0 does not answer: {error}") from None
        time.sleep(POLL_SECONDS)


def _wait_for_all(store: TCPStore, event: str, nodes: int, deadline: float) -> list[int]:
    """Returns the nodes that had not reported `event` by the deadline."""
    keys = [f"{event}/{node}" for node in range(nodes)]
    while not store.check(keys):
        if time.monotonic() > deadline:
            return [node for node, key in enumerate(keys) if not store.check([key])]
        time.sleep(POLL_SECONDS)
    return []


@contextmanager
def all_nodes_present(nodes: int, node_rank: int, address: str, port: int, seconds: int) -> Iterator[None]:
    """Raises TimeoutError unless all come within `seconds`."""
    deadline, is_host = time.monotonic() + seconds, node_rank == 0
    if not is_host:
        _wait_for_node_0(address, port, deadline)
    # With `multi_tenant`, torchrun shares this server.
    store = TCPStore(address, port, is_master=is_host, timeout=timedelta(seconds=ANSWER_SECONDS), multi_tenant=True)
    store.set(f"joined/{node_rank}", "")
    if missing := _wait_for_all(store, "joined", nodes, deadline):
        raise TimeoutError(f"missing: NODE_RANK {', '.join(map(str, missing))}")
    yield
    # Node 0 leaves last, or a node still in torchrun's exit barrier would end a good job with a traceback.
    with suppress(DistError):  # If node 0 is gone, it has reported why.
        store.set(f"left/{node_rank}", "")
        if is_host:
            _wait_for_all(store, "left", nodes, time.monotonic() + ANSWER_SECONDS)
