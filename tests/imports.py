"""Makes the slow imports once: in each of pytest's workers, and in the server that forks their ranks."""

import gc
import importlib
import pkgutil
import re

import pytest  # noqa: F401
import scipy.sparse.csgraph
import scipy.special  # noqa: F401
import torch._dynamo
import torch.distributed.checkpoint  # noqa: F401

import tunebook
from tunebook.model.bnb import import_bitsandbytes

import_bitsandbytes()  # before a test's own use of peft does, which would ask the hub for a kernel
for module in pkgutil.walk_packages(tunebook.__path__, "tunebook."):
    if module.name != "tunebook.__main__":
        importlib.import_module(module.name)

# A full collection would go through all the libraries' objects, which takes longer than many a tiny run.
gc.freeze()
gc.set_threshold(50_000)
re._MAXCACHE = 20_000  # transformers compiles hundreds of patterns for each model.
