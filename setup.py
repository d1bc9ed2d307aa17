"""Refuses to build an empty wheel. All metadata is in pyproject.toml."""

from pathlib import Path

from setuptools import setup

if not (Path(__file__).parent / "src/tunebook/core/__init__.py").exists():
    raise SystemExit(
        "src/tunebook/core is not a link to core/, so the package would be empty. "
        "Clone again with symbolic links: git clone -c core.symlinks=true ..."
    )

setup()
