"""From a command line to a running job. Nothing here imports torch before the flags are parsed."""

from tunebook.cli.entry import run_recipe, show_command

__all__ = ["run_recipe", "show_command"]
