"""What must hold for a model that no rank can hold."""

import json
import math
import re
import shutil
import sys
from collections import defaultdict

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoModelForImageTextToText

from tests.helpers import command_line, read_json, torchrun
from tunebook.core.layout import published_layout
from tunebook.core.shards import local_range
from tunebook.core.tensor_files import TensorFiles, TensorInfo, write_model_files
from tunebook.model.parameters import set_storage_dtypes
from tunebook.recipes.glm4v_moe.config import Config
from tunebook.recipes.glm4v_moe.freeze import freeze
from tunebook.recipes.glm4v_moe.model.parts import build_model, units
from tunebook.recipes.glm4v_moe.model.tiny import tiny_config, tiny_processor
from tunebook.sources.models import Source
from tunebook.vlm.parallel.sharding import shard
from tunebook.weights import export
from tunebook.weights.layout import base_tensors, match_layout, overlaps
from tunebook.weights.load import build_empty


def published_tensors(folder):
    tensors = {}
    for line in (folder / "tensor_shapes.tsv").read_text().splitlines()[1:]:
        pattern, shape, dtype, _ = line.split("\t")
        names = [pattern]
        for first, last in re.findall(r"(\d+)-(\d+)", pattern):
            names = [
                name.replace(f"{first}-{last}", str(n), 1) for name in names for n in range(int(first), int(last) + 1)
            ]
        tensors |= dict.fromkeys(names, TensorInfo(tuple(map(int, shape.split(","))), getattr(torch, dtype)))
    return tensors


@pytest.mark.parametrize("ep_size", [8, pytest.param(1, marks=pytest.mark.scale)])
def test_128_ranks_read_the_real_checkpoint_exactly_once(real_data, monkeypatch, tmp_path, ep_size):
    folder, config = real_data / "model_meta/GLM-4.5V", Config(ep_size=ep_size)
    on_disk = published_tensors(folder)
    assert len(on_disk) == 18_106
    model, _ = build_model(config, Source("real", folder))
    freeze(model, config)
    set_storage_dtypes(model, torch.bfloat16)
    # torch would take this mesh for an equal one on which an earlier `plan` was rank 0.
    DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache.cache_clear()
    getattr(torch._C, "_clear_DTensor_sharding_propagator_cache", lambda: None)()
    dist.init_process_group("fake", store=FakeStore(), rank=77, world_size=128)
    try:
        shard(model, units(model), torch.device("cpu"), torch.bfloat16, config.mesh(128))
        layout, tensors = match_layout(model, on_disk), base_tensors(model)
        reads, ranges = defaultdict(list), {}
        for name, _ in model.named_parameters():
            tensor = tensors[name]
            if (kind := (tensor.shape, tensor.placements)) not in ranges:
                ranges[kind] = ranges_by_rank(tensor)
            assert ranges[kind][77] == local_range(tensor) and len(ranges[kind][77]) == tensor.to_local().numel()
            for piece, span in (item for wanted in ranges[kind] for item in overlaps(layout[name], wanted)):
                reads[piece.name].append(span)
    finally:
        dist.destroy_process_group()

    # The router biases are buffers, which every rank reads whole.
    assert reads.keys() == {name for name in on_disk if "e_score_correction_bias" not in name}
    for name, spans in reads.items():
        spans.sort(key=lambda span: span.start)
        assert [0, *(span.stop for span in spans)] == [*(span.start for span in spans), math.prod(on_disk[name].shape)]

    files, written = TensorFiles([]), {}
    files.tensors = on_disk
    monkeypatch.setattr(TensorFiles, "of_model", lambda _: files)
    monkeypatch.setattr(export, "write_model_files", lambda _, infos, *rest: written.update(infos))
    export.export_model(
        export.Tuned.in_memory(model), folder, tmp_path / "export", args={}, write_side_files=lambda _: None
    )
    assert written == on_disk


def ranges_by_rank(tensor):
    grid, ranges = tensor.device_mesh.mesh, []
    for rank in range(128):
        place = (grid == rank).nonzero()[0].tolist()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(DeviceMesh, "get_coordinate", lambda _, place=place: place)
            patch.setattr(DeviceMesh, "_sym_get_coordinate", lambda _, axis, place=place: place[axis], raising=False)
            ranges.append(local_range(tensor))
    return ranges


def write_wider(folder, base, text, vision=()):
    """The tiny model with other sizes, written without ever being in memory. Returns the model on the meta device."""
    config = tiny_config(tiny_processor())
    config.text_config.update(text)
    config.vision_config.update({"out_hidden_size": text["hidden_size"], **dict(vision)})
    model = build_empty(AutoModelForImageTextToText.from_config, config)
    shutil.copytree(base, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    config.save_pretrained(folder)
    infos = {
        piece.name: TensorInfo(piece.shape, torch.float32)
        for pieces in published_layout(model, base_tensors(model)).values()
        for piece in pieces
    }
    write_model_files(folder, infos, lambda name: 0.02 * torch.randn(infos[name].shape), 2**29)
    return model


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.scale
@pytest.mark.parametrize(("layers", "count"), [(4, 2), (22, 4)])
def test_no_rank_holds_the_whole_model(base, tmp_path, layers, count):
    sizes = {"hidden_size": 512, "moe_intermediate_size": 512, "n_routed_experts": 32, "num_hidden_layers": layers + 2}
    model = write_wider(tmp_path / "base", base, sizes)
    total, layer = (
        sum(weight.nbytes for weight in part.parameters()) for part in (model, model.model.language_model.layers[1])
    )
    assert count == 2 or total > 2e9
    torchrun(count, "tests.glm4v_moe.memory_worker", base, tmp_path / "base", tmp_path)
    for rank in range(count):
        peaks = read_json(tmp_path / f"rank-{rank}.json")
        print(
            f"rank {rank}, of {total >> 20} MiB with layers of {layer >> 20}:",
            {name: size >> 20 for name, size in peaks.items()},
        )
        assert peaks["share"] == pytest.approx(total / count, rel=0.01)
        assert all(
            0.9 * peaks["share"] < peaks[phase] <= peaks["share"] + 2 * layer for phase in ("load", "save", "export")
        )
        assert peaks["merge"] <= 3 * layer
    shutil.rmtree(tmp_path)


@pytest.mark.scale
def test_plan_equals_what_a_run_allocates(glm, job, tmp_path):
    variants = [
        ["--no-freeze-vision-encoder"],
        ["--dtype", "bf16", "--ep-size", 2],
        ["--dtype", "bf16", "--lora-rank", 3],
        ["--lora-rank", 3, "--ep-size", 2, "--frozen-weights", "sharded"],
        ["--shard-size", 1, "--freeze-part", "lm_head"],
    ]
    lines = [
        command_line([job, flags, "--train-iters", 1, "--save", tmp_path / str(n)]) for n, flags in enumerate(variants)
    ]
    torchrun(2, "tests.glm4v_moe.plan_worker", tmp_path / "allocated.json", json.dumps(lines))
    for flags, allocated in zip(variants, read_json(tmp_path / "allocated.json"), strict=True):
        glm("plan", job, flags, "--world-size", 2, "--device-memory-gib", 80, "--save", tmp_path / "plan")
        planned = read_json(tmp_path / "plan/plan.json")["bytes_per_device"]
        assert {name: planned[name] for name in allocated} == allocated
