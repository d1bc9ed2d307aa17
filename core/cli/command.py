"""The `tunebook` command: finds a recipe, by name or by folder, and runs it."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

import tunebook.recipes
from tunebook.core.errors import InputError

RECIPES_FOLDER = Path(tunebook.recipes.__file__).resolve().parent
USAGE = """\
usage: tunebook <recipe> [verb] [flags]   run a recipe, by name or from its folder

recipes: {recipes}
`tunebook <recipe> --help` lists its verbs and flags."""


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
    spec = importlib.machinery.ModuleSpec("tunebook_recipe_copy", loader=None, is_package=True)
    spec.submodule_search_locations = [str(folder)]
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"{spec.name}.__main__")


def main() -> int:
    arguments = sys.argv[1:]
    if not arguments or arguments[0] in ("-h", "--help"):
        print(USAGE.format(recipes=", ".join(recipe_names())))
        return 0
    try:
        recipe = import_recipe(find_recipe(arguments[0]))
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.status
    return int(recipe.main(arguments[1:]))
