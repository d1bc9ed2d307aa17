import sys
from collections.abc import Sequence
from pathlib import Path

from tunebook.cli import run_recipe

from .config import Config

VERBS = ("train", "eval", "predict", "export", "check", "plan", "pairs", "review")


def run(verb: str, config: Config) -> None:
    # Imported here, so that --help does not wait for torch.
    from . import evaluate, export, trainer
    from .verbs import check, pairs, plan, predict

    verbs = {
        "train": trainer.train,
        "eval": evaluate.run_eval,
        "predict": predict.run_predict,
        "export": export.run_export,
        "check": check.run_check,
        "plan": plan.run_plan,
        "pairs": pairs.run_pairs,
        "review": predict.run_review,
    }
    verbs[verb](config)


def main(argv: Sequence[str]) -> int:
    return run_recipe(run, Config, VERBS, argv, Path(__file__).resolve().parent)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
