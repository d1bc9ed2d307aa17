"""The `tunebook` command."""

import argparse
import sys
from importlib.metadata import version
from pathlib import Path

from tunebook.cli.copying import copy_recipe
from tunebook.cli.finding import find_recipe, import_recipe, recipe_names
from tunebook.console import log_to_console, report
from tunebook.core.ascend import import_torch_npu, restart_with_cann
from tunebook.core.errors import RunError, as_run_error
from tunebook.settings.marks import flag

MESH_SETTINGS = ("shard_size", "ep_size", "cp_size")
USAGE = """\
usage: tunebook <recipe> [verb] [flags]   run a recipe, by name or from its folder
       tunebook new <recipe> <folder>     copy a recipe as the start of your own
       tunebook diff <run> [<run> ...]    say whether runs beat the first, or one its own start
       tunebook <recipe> compare [flags]  pick a learning rate, and train several seeds
       tunebook doctor                    check the devices, the links and a tiny job
       tunebook --version

recipes: {recipes}
`tunebook <recipe> [verb] --help` lists its verbs, and that verb's flags."""


def doctor(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "tunebook doctor", description="Checks what a job needs. Start it on each node, as you would start training."
    )
    parser.add_argument("--device", help="default: the one that training would take")
    parser.add_argument("--dtype", help="the one to check besides fp32 (default: the device's usual one)")
    parser.add_argument("--save", type=Path, default=Path("runs/doctor"), help="a folder beside your runs")
    parser.add_argument("--no-shared-folder", action="store_true", help="the nodes need not share --save")
    parser.add_argument("--recipes", nargs="*", help="whose tiny models to train (default: that of run.sh, else all)")
    for name in MESH_SETTINGS:
        parser.add_argument(flag(name), type=int, metavar="N", help="as in training")
    flags = parser.parse_args(arguments)
    recipes = [*map(find_recipe, recipe_names() if flags.recipes is None else flags.recipes)]
    mesh = {name: size for name in MESH_SETTINGS if (size := getattr(flags, name)) is not None}
    log_to_console()
    import_torch_npu()
    from tunebook.cli.doctor.examine import Examination, examine

    asked = Examination(flags.device, flags.dtype, flags.save, not flags.no_shared_folder, recipes, mesh)
    return examine(asked, ["doctor", *arguments])


def diff(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("tunebook diff", description="Compares evaluations of the same samples.")
    parser.add_argument("a", type=Path, help="a run, or a folder that `eval` wrote")
    parser.add_argument("b", type=Path, nargs="*", help="others (default: compare A before and after training)")
    parser.add_argument("--save", type=Path, default=Path("runs/diff"), help="for the page (default: runs/diff)")
    flags = parser.parse_args(arguments)
    log_to_console()
    from tunebook.evaluation.diff import diff

    diff([flags.a, *flags.b], flags.save)
    return 0


def main() -> int:
    arguments = sys.argv[1:]
    if not arguments or arguments[0] in ("-h", "--help"):
        print(USAGE.format(recipes=", ".join(recipe_names())))
        return 0
    if "--version" in arguments[:2]:  # run.sh puts its recipe first.
        print(f"tunebook {version('tunebook')}")
        return 0
    try:
        if arguments[0] == "new":
            copy_recipe(arguments[1:])
            return 0
        if arguments[0] == "diff":
            return diff(arguments[1:])
        restart_with_cann(arguments)
        if arguments[0] == "doctor":
            return doctor(arguments[1:])
        if arguments[1:2] == ["doctor"]:
            return doctor([f"--recipes={arguments[0]}", *arguments[2:]])
        recipe = import_recipe(find_recipe(arguments[0]))
        if arguments[1:2] == ["diff"] and "diff" not in getattr(recipe, "VERBS", ()):
            return diff(arguments[2:])
        if arguments[1:2] == ["compare"] and "compare" not in getattr(recipe, "VERBS", ()):
            from tunebook.cli.compare import compare

            return compare(find_recipe(arguments[0]), recipe, arguments[2:])
    except (RunError, OSError) as error:
        report(f"error: {as_run_error(error)}")
        return as_run_error(error).status
    return int(recipe.main(arguments[1:]))
