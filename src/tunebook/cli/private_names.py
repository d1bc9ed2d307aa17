"""The undocumented names of torch and transformers that tunebook relies on, checked before any work is spent."""

import importlib.util
import re
from functools import cache
from pathlib import Path

from tunebook.core.errors import RunError, first_few

# By the file that defines them. Many are set on instances only, and setting a renamed one would do nothing at all.
IN_FILES = {
    "torch/_guards.py": ("active_fake_mode",),
    "torch/_ops.py": ("_schema",),
    "torch/_subclasses/fake_tensor.py": ("FakeTensor", "FakeTensorMode"),
    "torch/distributed/_tools/fake_collectives.py": ("_allgather_base_", "_reduce_scatter_base_"),
    "torch/distributed/checkpoint/filesystem.py": ("_StorageInfo",),
    "torch/distributed/elastic/multiprocessing/api.py": ("_terminate_process_handler",),
    "torch/distributed/tensor/_utils.py": ("compute_local_shape_and_global_offset",),
    "torch/nn/modules/module.py": ("_parameters",),
    "torch/testing/_internal/distributed/fake_pg.py": ("FakeStore",),
    "torch/utils/_python_dispatch.py": ("TorchDispatchMode",),
    "torch/utils/_pytree.py": ("tree_leaves",),
    "transformers/configuration_utils.py": ("_attn_implementation",),
    "transformers/core_model_loading.py": ("_weight_conversions",),
    "transformers/integrations/moe.py": ("_apply_gate", "_grouped_mm"),
    "transformers/modeling_layers.py": ("_gradient_checkpointing_func",),
    "transformers/modeling_utils.py": ("_keep_in_fp32_modules_strict", "_init_weights", "should_save_on_this_rank"),
}
OPERATORS = (
    "_foreach_mul_",
    "_grouped_mm",
    "_local_scalar_dense",
    "_flash_attention_forward",
    "_efficient_attention_forward",
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_flash_attention_for_cpu_backward",
)
ONEDNN_OPERATORS = ("_linear_pointwise", "_reorder_linear_weight", "_is_mkldnn_bf16_supported")


@cache
def require_private_names() -> None:
    import torch

    from tunebook.hardware.products import prefers_onednn

    lacking = [f"torch.ops.aten.{name}" for name in OPERATORS if not hasattr(torch.ops.aten, name)]
    if prefers_onednn():
        lacking += [f"torch.ops.mkldnn.{name}" for name in ONEDNN_OPERATORS if not hasattr(torch.ops.mkldnn, name)]
    for file, names in IN_FILES.items():
        spec = importlib.util.find_spec(file.partition("/")[0])
        path = Path(str(spec and spec.origin)).parents[1] / file
        words = set(re.findall(rb"\w+", path.read_bytes())) if path.is_file() else set()
        lacking += [f"{name} in {file}" for name in names if name.encode() not in words]
    if lacking:
        raise RunError(
            f"the installed libraries lack {first_few(lacking)}, which tunebook relies on. "
            "Install the tested versions, which constraints/ lists"
        )
