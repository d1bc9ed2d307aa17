"""A patch-embedding Conv3d as a matrix product: torch 2.9's Conv3d is slow, and NPUs support it only in part."""

import torch
from torch import nn
from torch.nn import functional


class _PatchConv3d(nn.Conv3d):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        patches = input
        for axis, size in zip((-3, -2, -1), self.kernel_size, strict=True):
            patches = patches.narrow(axis, 0, patches.shape[axis] // size * size)
        depth, height, width = self.kernel_size
        # [..., C, D*d, H*h, W*w] -> [..., C, D, d, H, h, W, w] -> [..., D, H, W, C*d*h*w]
        patches = patches.unflatten(-1, (-1, width)).unflatten(-3, (-1, height)).unflatten(-5, (-1, depth))
        patches = patches.movedim((-7, -5, -3), (-4, -3, -2)).flatten(-4)
        return functional.linear(patches, self.weight.flatten(1), self.bias).movedim(-1, -4).contiguous()


def patch_conv3d(model: nn.Module) -> int:
    """Converts, in place, each Conv3d whose patches do not overlap. Returns how many it converted."""
    layers = [module for module in model.modules() if type(module) is nn.Conv3d and _cuts_patches(module)]
    for layer in layers:
        layer.__class__ = _PatchConv3d
    return len(layers)


def _cuts_patches(layer: nn.Conv3d) -> bool:
    unpadded = layer.padding in ((0, 0, 0), "valid")
    return layer.stride == layer.kernel_size and unpadded and layer.dilation == (1, 1, 1) and layer.groups == 1
