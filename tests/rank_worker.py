"""Runs several command lines of a recipe in one job, since starting the ranks takes longer than a tiny run."""

import importlib
import json
import sys

import torch

from tunebook.core.hardware import ranks

if __name__ == "__main__":
    ranks.start_process_group(torch.device("cpu"))
    recipe = importlib.import_module(f"tunebook.recipes.{sys.argv[1]}.__main__")
    for argv in json.loads(sys.argv[2]):
        assert recipe.main(argv) == 0, argv
    torch.distributed.destroy_process_group()
