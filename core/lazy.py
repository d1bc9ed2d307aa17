"""Lets a package offer names whose modules import torch, without importing it."""

import ast
import importlib
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any


def on_first_use(package: str) -> Callable[[str], Any]:
    """A `__getattr__` for a package, which carries out each import that it has under `if TYPE_CHECKING` when asked."""

    @cache
    def homes() -> dict[str, str]:
        nodes = ast.walk(ast.parse(Path(sys.modules[package].__path__[0], "__init__.py").read_bytes()))
        return {
            each.name: str(node.module) for node in nodes if isinstance(node, ast.ImportFrom) for each in node.names
        }

    def get(name: str) -> Any:
        if name not in homes():
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        if homes()[name] == package:
            return importlib.import_module(f"{package}.{name}")
        return getattr(importlib.import_module(homes()[name]), name)

    return get
