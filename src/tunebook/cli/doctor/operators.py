"""Checks the fast operators on each rank's device against plain fp32 on the CPU."""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import nn

from tunebook.cli.doctor.comparisons import Comparison, comparisons
from tunebook.cli.doctor.findings import Findings
from tunebook.core.errors import first_few, log
from tunebook.core.seeds import seeded
from tunebook.hardware import ranks
from tunebook.settings.common import OptimizerSettings
from tunebook.training.step import build_optimizer

# For the norm of the difference over the norm of the plain result.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}

Errors = dict[str, float]


def check_operators(device: torch.device, dtypes: list[torch.dtype], findings: Findings) -> list[str]:
    """Returns the names of those that fail. Every rank must call this."""
    failed = []
    for dtype in dtypes:
        with seeded("doctor"):
            checks = {item.name: partial(_compare, item, device, dtype) for item in comparisons(device, dtype)}
            checks["AdamW"] = partial(_compare_optimizer, device, dtype)
            if dtype == torch.float32 and device.type != "mps":
                checks["all-reduce"] = partial(_reduce, device)
            failed += [name for name, check in checks.items() if not _passes(name, check, dtype, findings)]
    if not failed:
        findings.add("operators", f"all agree with the CPU in {' and '.join(map(_name, dtypes))}")
    return failed


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _passes(name: str, check: Callable[[], Errors], dtype: torch.dtype, findings: Findings) -> bool:
    try:
        errors = check()
    except Exception as error:  # Whatever a driver raises, the other checks are still worth seeing.
        passed, detail = False, f"{type(error).__name__}: {str(error).strip()[:500]}"
    else:
        passed = all(error <= TOLERANCES[dtype] for error in errors.values())
        detail = "  ".join(f"{what} {error:.1e}" for what, error in errors.items())
    failures = {str(rank): text for rank, (is_right, text) in enumerate(ranks.gather((passed, detail))) if not is_right}
    detail = next(iter(failures.values()), detail)
    log.info("%-24s %-9s %-7s %s", name, _name(dtype), "FAILED" if failures else "ok", detail)
    if failures:
        text = f"{name} in {_name(dtype)} on rank {first_few([*failures])}: {detail}"
        findings.add("operators", text, passed=False, shown=False)
    return not failures


def _error(found: list[torch.Tensor], expected: list[torch.Tensor]) -> float:
    """The largest relative error; NaN if there is one."""
    pairs = zip(found, expected, strict=True)
    return torch.stack([(ours.float().cpu() - plain).norm() / plain.norm() for ours, plain in pairs]).max().item()


def _compare(comparison: Comparison, device: torch.device, dtype: torch.dtype) -> Errors:
    rounded = [tensor.to(dtype) for tensor in comparison.inputs]
    plain_inputs = [tensor.to(torch.float32, copy=True).requires_grad_() for tensor in rounded]
    fast_inputs = [tensor.to(device, copy=True).requires_grad_() for tensor in rounded]
    expected = comparison.plain(*plain_inputs, *comparison.constants)
    found = comparison.fast(*fast_inputs, *(tensor.to(device) for tensor in comparison.constants))
    direction = torch.randn_like(expected)
    gradients = torch.autograd.grad(found, fast_inputs, direction.to(device, found.dtype))
    return {
        "forward": _error([found], [expected]),
        "backward": _error([*gradients], [*torch.autograd.grad(expected, plain_inputs, direction)]),
    }


def _compare_optimizer(device: torch.device, dtype: torch.dtype) -> Errors:
    config, start = OptimizerSettings(lr=0.1, weight_decay=0.1), torch.randn(64, 64)
    ours, plain = (nn.Parameter(start.to(place, copy=True)) for place in (device, torch.device("cpu")))
    optimizers = {
        ours: build_optimizer(nn.ParameterList([ours]), config, dtype),
        plain: torch.optim.AdamW([plain], config.lr, weight_decay=config.weight_decay, foreach=False),
    }
    for gradient in torch.randn(3, *start.shape):
        for weight, optimizer in optimizers.items():
            weight.grad = gradient.to(weight.device, copy=True)
            optimizer.step()
    return {"update": _error([ours.cpu() - start], [plain - start])}


def _reduce(device: torch.device) -> Errors:
    """Even a group of one shows that the backend starts."""
    ranks.start_process_group(device)
    values = torch.ones(4, device=device)
    dist.all_reduce(values)
    return {"sum": _error([values], [torch.full((4,), float(ranks.world_size()))])}
