"""Sends data between every two ranks, and through the folder that they share."""

import os
import shutil
import socket
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

from tunebook.cli.doctor.findings import Findings
from tunebook.core.errors import first_few
from tunebook.core.files import flush_to_disk
from tunebook.environment import ranks_in_node
from tunebook.hardware import ranks

MESSAGE_BYTES, FILE_BYTES = 2**25, 2**26
REPEATS = 3
SLOW_SHARE = 0.25  # of the median of a link's kind
SECONDS_FOR_A_FILE_TO_SHOW = 65  # NFS caches a folder's listing for up to a minute


def check_links(device: torch.device, findings: Findings) -> None:
    """In round k, each rank sends to the k-th after it. Every rank must call this."""
    count, rank = ranks.world_size(), ranks.rank()
    own = {((rank - shift) % count, rank): _exchange(device, shift) for shift in range(1, count)}
    links = {pair: speed for part in ranks.gather(own) for pair, speed in part.items()}
    if wrong := [f"{sender} to {receiver}" for (sender, receiver), speed in links.items() if not speed]:
        findings.add("links", f"the data arrived changed from rank {first_few(wrong)}", passed=False)
        return
    nodes = ranks.gather(os.environ.get("GROUP_RANK") or socket.gethostname())
    for name, is_inside in (("links in a node", True), ("links across", False)):
        if speeds := {pair: links[pair] for pair in links if (nodes[pair[0]] == nodes[pair[1]]) == is_inside}:
            median, (sender, receiver) = statistics.median(speeds.values()), min(speeds, key=speeds.__getitem__)
            least = speeds[sender, receiver]
            note = ". That one is far slower than the rest" * (least < SLOW_SHARE * median)
            slowest = f"slowest {least:.2f} from rank {sender} to {receiver}"
            findings.add(name, f"{len(speeds)}, median {median:.2f} GB/s, {slowest}{note}")


def _exchange(device: torch.device, shift: int) -> float:
    """The best GB/s at which this rank received, or 0 if the data was wrong."""
    count, rank, length = ranks.world_size(), ranks.rank(), MESSAGE_BYTES // 4
    sender, receiver = (rank - shift) % count, (rank + shift) % count
    pattern = torch.arange(length, dtype=torch.int32, device=device)
    sent, received = pattern + rank, torch.zeros_like(pattern)
    incoming, outgoing = ([length * (other == peer) for other in range(count)] for peer in (sender, receiver))
    seconds = []
    for _ in range(REPEATS):
        ranks.barrier()
        start = time.perf_counter()
        dist.all_to_all_single(received, sent, incoming, outgoing)
        received[0].item()  # waits for the device
        seconds.append(time.perf_counter() - start)
    return MESSAGE_BYTES / 1e9 / min(seconds) * torch.equal(received, pattern + sender)


def check_folder(folder: Path, findings: Findings, *, must_be_shared: bool) -> bool:
    """Whether all nodes see the same folder. Each writes to it at the same time. Every rank must call this."""
    mark = Path(ranks.on_main(lambda: tempfile.mkdtemp(prefix=".mark-", dir=folder)))
    deadline = time.monotonic() + SECONDS_FOR_A_FILE_TO_SHOW * must_be_shared
    while mark.name not in (path.name for path in folder.iterdir()) and time.monotonic() < deadline:
        time.sleep(0.5)
    blind = ranks.gather(not (folder / mark.name).exists())[:: ranks_in_node()]
    ranks.on_main(mark.rmdir)
    speeds, free = zip(*ranks.together(lambda: _write(folder), ranks.leads_node()), strict=True)
    text = f"{folder.absolute()}: {min(free) / 2**30:,.0f} GiB free, written at {min(speeds):.2f} GB/s a node"
    if apart := [str(node) for node, is_blind in enumerate(blind) if is_blind]:
        text += f". Node {first_few(apart)} does not share it with node 0, so training there needs --train-url"
    findings.add("folder", text, passed=not (apart and must_be_shared))
    return not apart


def _write(folder: Path) -> tuple[float, int]:
    """GB/s, and the free bytes."""
    content = os.urandom(FILE_BYTES)
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        start = time.perf_counter()
        Path(file.name).write_bytes(content)
        flush_to_disk(Path(file.name))
        seconds = time.perf_counter() - start
    return FILE_BYTES / 1e9 / seconds, shutil.disk_usage(folder).free
