import copy

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.models.deepseek_ocr2.modeling_deepseek_ocr2 import (
    DeepseekOcr2SamVisionLayer,
    DeepseekOcr2SamVisionSdpaAttention,
)

from tests.helpers import assert_same_gradients
from tunebook.recipes.deepseek_ocr2.model.sam import fold_position_bias
from tunebook.recipes.deepseek_ocr2.model.tiny import tiny_config, tiny_processor
from tunebook.recipes.deepseek_ocr2.model.vision_encoder import take_views_in_turns


@pytest.mark.parametrize(("rows", "columns"), [(14, 14), (9, 9), (5, 17)])
def test_the_folded_bias_gives_the_stock_output_and_gradients_in_a_fused_kernel(rows, columns):
    torch.manual_seed(0)
    sizes = tiny_config(tiny_processor()).vision_config.sam_config
    stock = DeepseekOcr2SamVisionSdpaAttention(sizes, window_size=14)
    for table in (stock.rel_pos_h, stock.rel_pos_w):
        torch.nn.init.normal_(table)
    fold_position_bias(folded := copy.deepcopy(stock))
    patches, direction = torch.randn(2, 2, rows, columns, sizes.hidden_size)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # which refuses a bias that needs a gradient
        found = folded(patches)[0]
    expected = stock(patches)[0]
    torch.testing.assert_close(found, expected)
    for output in (found, expected):
        output.backward(direction / rows)
    assert_same_gradients(folded, stock)


@pytest.mark.parametrize("window", [0, 14])
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("on_amd", [False, True])
def test_a_block_in_turns_and_strips_gives_the_stock_output(window, trains, on_amd, monkeypatch):
    """Five views of 40 x 35 go in three turns, and 1,400 queries leave the last strip short."""
    monkeypatch.setattr("tunebook.hardware.attention._has_slow_kernel", lambda: on_amd)
    torch.manual_seed(0)
    sizes = tiny_config(tiny_processor()).vision_config.sam_config
    sizes._attn_implementation = "sdpa"
    stock = DeepseekOcr2SamVisionLayer(sizes, window).requires_grad_(trains)
    for table in (stock.attn.rel_pos_h, stock.attn.rel_pos_w):
        torch.nn.init.normal_(table)
    fold_position_bias(ours := copy.deepcopy(stock))
    take_views_in_turns(ours)
    turns = []
    ours.mlp.register_forward_pre_hook(lambda _, inputs: turns.append(len(inputs[0])))
    views = torch.randn(5, 40, 35, sizes.hidden_size)
    found, expected = ours(views), stock(views)
    torch.testing.assert_close(found, expected)
    assert turns == [2, 2, 1]
    if trains:
        for output in (found, expected):
            output.square().mean().backward()
        assert_same_gradients(ours, stock)
