import sys
from collections.abc import Sequence
from pathlib import Path

from tunebook.cli import run_recipe

from .config import Config

VERBS = ("train", "eval", "predict", "export", "check", "plan", "chat", "pairs", "review")


def run(verb: str, config: Config) -> None:
    # Imported here, so that --help does not wait for torch.
    from . import evaluate, export, predictor, trainer
    from .verbs import check, pairs, plan, pool

    verbs = {
        "train": trainer.train,
        "eval": evaluate.run_eval,
        "predict": pool.run_predict if config.fields_schema else evaluate.run_predict,
        "export": export.run_export,
        "check": check.run_check,
        "plan": plan.run_plan,
        "chat": predictor.run_chat,
        "pairs": pairs.run_pairs,
        "review": pool.run_review,
    }
    verbs[verb](config)


def main(argv: Sequence[str]) -> int:
    return run_recipe(run, Config, VERBS, argv, Path(__file__).resolve().parent)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
