"""Finds a recipe, by name or by folder, and imports it."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

import tunebook.recipes
from tunebook.core.errors import InputError
from tunebook.core.files import digest

RECIPES_FOLDER = Path(tunebook.recipes.__file__).resolve().parent


def recipe_names() -> list[str]:
    return sorted(main.parent.name for main in RECIPES_FOLDER.glob("*/__main__.py"))


def find_recipe(name: str) -> Path:
    folder = RECIPES_FOLDER / name if name in recipe_names() else Path(name).resolve()
    if not (folder / "__main__.py").is_file():
        raise InputError(f"{name} is neither a recipe ({', '.join(recipe_names())}) nor a folder that holds one")
    return folder


def import_recipe(folder: Path) -> ModuleType:
    """Imports the folder's `__main__` inside a package, so that a copy's relative imports find the copy."""
    if folder.parent == RECIPES_FOLDER and folder.name.isidentifier():
        return importlib.import_module(f"tunebook.recipes.{folder.name}.__main__")
    spec = importlib.machinery.ModuleSpec(f"tunebook_recipe_copy_{digest(folder)}", loader=None, is_package=True)
    spec.submodule_search_locations = [str(folder)]
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"{spec.name}.__main__")
