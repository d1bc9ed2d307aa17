"""Trains one step on each rank, and writes down what rank 0 holds when its optimizer has stepped."""

import json
import sys
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from tunebook.core.shards import local_part
from tunebook.hardware import ranks
from tunebook.recipes.glm4v_moe import trainer
from tunebook.recipes.glm4v_moe.__main__ import main

models, results = [], []


def size(tensors):
    return sum(local_part(tensor).nbytes for tensor in tensors if tensor is not None)


def record(optimizer, *_):
    weights = list(models[-1].model.parameters())
    moments = [state[key] for state in optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")]
    results.append({"weights": size(weights), "gradients": size(w.grad for w in weights), "optimizer": size(moments)})


if __name__ == "__main__":
    ranks.start_process_group(torch.device("cpu"))
    load_model = trainer.load_model
    trainer.load_model = lambda *args, **kwargs: models.append(load_model(*args, **kwargs)) or models[-1]
    register_optimizer_step_post_hook(record)
    for argv in json.loads(sys.argv[2]):
        assert main(argv) == 0
    if ranks.is_main():
        Path(sys.argv[1]).write_text(json.dumps(results))
    torch.distributed.destroy_process_group()
