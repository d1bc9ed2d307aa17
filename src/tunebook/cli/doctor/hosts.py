"""Describes the nodes: their libraries, devices and launch variables."""

import os
import platform
from collections import Counter
from importlib.metadata import PackageNotFoundError, version

import torch

from tunebook.cli.doctor.findings import Findings
from tunebook.core.ascend import ascend_host
from tunebook.core.device import device_count
from tunebook.environment import ranks_in_node
from tunebook.hardware import ranks

PACKAGES = ("tunebook", "torch", "torchvision", "torch-npu", "transformers", "peft", "accelerate", "flash-attn")
# Named one by one, so that no token gets into a bug report.
VARIABLES = (
    *("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "NCCL_IB_DISABLE", "NCCL_P2P_DISABLE", "HCCL_SOCKET_IFNAME"),
    *("CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES", "PYTORCH_NPU_ALLOC_CONF", "TASK_QUEUE_ENABLE"),
)


def describe_hosts(device: torch.device, findings: Findings) -> None:
    """Nodes whose libraries differ are a failure. Every rank must call this."""
    nodes = ranks.gather(_facts(device))[:: ranks_in_node()]
    findings.add("ranks", f"{ranks.world_size()} on {len(nodes)} node(s)", shown=False)
    for name in dict.fromkeys(name for node in nodes for name in node):
        values = [node.get(name, "not set") for node in nodes]
        kinds = [*dict.fromkeys(values)]
        text = "; ".join(kind + f" (first on node {values.index(kind)})" * (len(kinds) > 1) for kind in kinds)
        findings.add(name, text, passed=len(kinds) == 1 or name not in PACKAGES, shown=False)


def _facts(device: torch.device) -> dict[str, str]:
    facts = {"python": f"{platform.python_version()} on {platform.system()} {platform.machine()}"}
    for package in PACKAGES:
        try:
            facts[package] = version(package)
        except PackageNotFoundError:
            facts[package] = "not installed"
    if device.type == "npu":
        facts["CANN"] = ascend_host().cann
    for kind in filter(device_count, ("npu", "cuda")):
        described = map(getattr(torch, kind).get_device_properties, range(device_count(kind)))
        models = Counter(f"{each.name} of {each.total_memory / 2**30:.0f} GiB" for each in described)
        facts[kind] = ", ".join(f"{count} x {model}" for model, count in models.items())
    return facts | {name: os.environ[name] for name in VARIABLES if name in os.environ}
