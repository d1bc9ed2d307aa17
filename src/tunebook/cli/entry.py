"""What a recipe's `main` calls: parse, start the ranks, run the verb, turn a failure into a status."""

import os
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path

from tunebook.cli.help import warn_of_ignored_flags
from tunebook.cli.parse import C, parse
from tunebook.cli.private_names import require_private_names
from tunebook.console import log_to_console, report
from tunebook.core.ascend import import_torch_npu
from tunebook.core.errors import InputError, RunError, log
from tunebook.environment import allocator_settings, launched_as_rank

# The other verbs only read and write files, so they run in one process.
VERBS_ON_ALL_RANKS = ("train", "eval", "predict")


def run_recipe(
    run: Callable[[str, C], None], config_type: type[C], verbs: Sequence[str], argv: Sequence[str], folder: Path
) -> int:
    """Calls `run(verb, config)` on every rank and returns the exit status. `folder` is the recipe's own."""
    log_to_console()
    try:
        command = parse(config_type, verbs, argv, folder)
        verb, config = command.verb, command.config

        os.environ.update(allocator_settings())
        import_torch_npu()
        require_private_names()
        # This imports torch, which --help and a mistyped flag should not wait for.
        from tunebook.cli.launch import adopt_modelarts_rank, launch, plan_launch

        adopt_modelarts_rank()
        is_on_all_ranks = verb in VERBS_ON_ALL_RANKS or config.OWN_VERBS.get(verb) == "predict"
        if (server := getattr(config, "server", None)) and verb not in ("eval", "predict", "review"):
            raise InputError(f"only eval, predict and review take --server, and {verb} does not")
        if is_on_all_ranks and not (launched_as_rank() or server):
            layout = plan_launch(config.device)
            if verb == "train":
                config.micro_batch_for(layout.world_size)
            if layout.world_size > 1:
                return launch(layout, [str(folder), *argv])
        # These import transformers, which a launcher does not need.
        from tunebook.cli.staging import staged
        from tunebook.hardware.job import run_job

        warn_of_ignored_flags(config, verb, argv)
        if config.trust_remote_code:
            log.info("--trust-remote-code has no effect: the model's code is transformers' own")

        def work() -> None:
            with staged(command) as local_config:
                run(verb, local_config)

        # These compute nothing, and a plan may be for a device that this host lacks.
        device = {"plan": "cpu", "check": config.device or "cpu", "export": config.device or "cpu"}.get(
            verb, config.device
        )
        return run_job(work, "cpu" if server else device, config.stall_minutes)
    except RunError as error:
        report(f"error: {error}")
        return error.status
    except SystemExit as parser_exit:
        return int(parser_exit.code or 0)


def show_command(purpose: str, folder: Path, arguments: Sequence[object]) -> None:
    """Logs a command for the recipe in `folder` that can be pasted into the caller's shell."""
    script = folder.resolve() / "run.sh"
    script = script.relative_to(Path.cwd()) if script.is_relative_to(Path.cwd()) else script
    log.info("\n%s:\n  %s", purpose, shlex.join(["bash", str(script), *map(str, arguments)]))
