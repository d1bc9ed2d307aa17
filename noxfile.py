"""Checks, run in the environment that started nox: a copy of torch per session would cost 6 GB each."""

import sys
from pathlib import Path

import nox

ROOT = Path(__file__).parent
RECIPES = sorted(script.parent.name for script in ROOT.glob("recipes/*/run.sh"))

nox.options.default_venv_backend = "none"


@nox.session
def lint(session: nox.Session) -> None:
    """ruff, on all code."""
    session.run(sys.executable, "-m", "ruff", "check", ".")
    session.run(sys.executable, "-m", "ruff", "format", "--check", ".")


@nox.session
def typecheck(session: nox.Session) -> None:
    """mypy, on the source."""
    session.run(sys.executable, "-m", "mypy")


def add_test_session(name: str) -> None:
    def run_tests(session: nox.Session) -> None:
        # Tiny models gain little from a second thread, and files run well side by side.
        arguments = [f"tests/{name}", "-m", "not scale", "-n", "2", "--dist", "loadfile", *session.posargs]
        session.run(sys.executable, "-m", "pytest", *arguments, env={"OMP_NUM_THREADS": "1"})

    run_tests.__doc__ = f"The tests in tests/{name}."
    nox.session(name=name)(run_tests)


for folder in ["core", *RECIPES]:
    if (ROOT / "tests" / folder).is_dir():
        add_test_session(folder)


@nox.session(default=False)
def scale(session: nox.Session) -> None:
    """The slow proofs: four ranks, a checkpoint of 2 GB, 128 fake ranks, and many kills."""
    session.run(sys.executable, "-m", "pytest", "tests", "-m", "scale", "-rP", *session.posargs)
