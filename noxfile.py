"""Checks, run in the environment that started nox: a copy of torch per session would cost 6 GB each."""

import json
import sys
import tempfile
import zipfile
from pathlib import Path

import nox

ROOT = Path(__file__).parent
RECIPES = sorted(script.parent.name for script in ROOT.glob("recipes/*/run.sh"))
TEST_FOLDERS = [
    f"tests/{name}" for name in ("core", *RECIPES, "npu", "safety", "release") if (ROOT / "tests" / name).is_dir()
]
# By file, since other files import servers and codecs that a borrowed host may lack.
ACCELERATOR_TESTS = [str(path) for path in sorted(ROOT.glob("tests/*/test_*.py")) if "accelerator" in path.read_text()]
VERSIONS = {
    "oldest": ["torch==2.9.0", "torchvision==0.24.0", "transformers==5.27.0"],  # the floors in pyproject.toml
    "ascend": ["-c", "constraints/ascend.txt", "-c", "constraints/libraries.txt"],  # without torch-npu itself
}
TRL = "trl==1.21.0"
HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1"}  # as in a job, for a benchmark that times both sides in its own process

nox.options.default_venv_backend = "none"


@nox.session(allow_parallel=True)
def lint(session: nox.Session) -> None:
    """ruff on all code, and the layers of the core."""
    session.run(sys.executable, "-m", "ruff", "check", ".")
    session.run(sys.executable, "-m", "ruff", "format", "--check", ".")
    session.run(
        sys.executable,
        "-c",
        "from importlinter.cli import lint_imports_command as main; main()",
        "--no-cache",
        "--no-logo",
    )


@nox.session(allow_parallel=True)
def typecheck(session: nox.Session) -> None:
    """mypy, on the source."""
    session.run(sys.executable, "-m", "mypy")


def run_tests(session: nox.Session, python: str, *folders: str) -> None:
    # Tiny models gain little from a second thread, and files run well side by side.
    arguments = [*folders, "-m", "not scale", "-n", "2", "--dist", "loadfile", "--no-loadscope-reorder"]
    session.run(python, "-m", "pytest", *arguments, *session.posargs, env={"OMP_NUM_THREADS": "1"})


def add_test_session(folder: str) -> None:
    def test(session: nox.Session) -> None:
        run_tests(session, sys.executable, folder)

    test.__doc__ = f"The tests in {folder}."
    nox.session(name=Path(folder).name, allow_parallel=True)(test)


for folder in TEST_FOLDERS:
    add_test_session(folder)


@nox.session(default=False)
def tests(session: nox.Session) -> None:
    """All of those folders at once, which imports torch once and keeps both cores busy."""
    run_tests(session, sys.executable, *TEST_FOLDERS)


@nox.session(default=False)
def scale(session: nox.Session) -> None:
    """The slow proofs: the longer demos, four ranks, measured memory and traffic, 128 fake ranks, and many kills."""
    session.run(sys.executable, "-m", "pytest", "tests", "-m", "scale", "-rP", *session.posargs)


@nox.session(default=False)
def soak(session: nox.Session) -> None:
    """Throws 200 kills, signals, full disks and outages at runs of all recipes. SOAK_SEED draws others."""
    session.run(sys.executable, "-m", "pytest", "tests/soak", "-n", "2", "-rP", *session.posargs)


@nox.session(default=False)
def accelerator(session: nox.Session) -> None:
    """The tests that need an NPU or a GPU. The other sessions hide the GPUs."""
    session.run(sys.executable, "-m", "pytest", *ACCELERATOR_TESTS, "-m", "accelerator", *session.posargs)


@nox.session(default=False)
def gpu(session: nox.Session) -> None:
    """The accelerator tests, then `ocr-real` against `Trainer`, offline. `-- --rehearse` runs it shrunken on a CPU."""
    session.env.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="0", PYTHONUNBUFFERED="1")
    if "--rehearse" not in session.posargs:
        session.run(sys.executable, "-c", "import sys, torch; torch.cuda.is_available() or sys.exit('there is no GPU')")
    tests = [*ACCELERATOR_TESTS, "-m", "accelerator", "-n", "auto", "--maxprocesses", "8"]
    comparison = ["ocr-real", "--device", "cuda"]
    try:
        session.run(sys.executable, "-m", "pytest", *tests, env={"OMP_NUM_THREADS": "1"})
    finally:  # A failed test should not cost a second turn on the GPU.
        session.run(sys.executable, "benchmarks/run.py", *comparison, *session.posargs)


@nox.session(default=False, venv_backend="venv")
@nox.parametrize("pins", [nox.param(pins, id=name) for name, pins in VERSIONS.items()])
def versions(session: nox.Session, pins: list[str]) -> None:
    """The default tests with older libraries, each set in an environment of its own."""
    session.install(*pins, "--editable", ".[dev]")
    run_tests(session, "python", *TEST_FOLDERS)


@nox.session(default=False)
def benchmarks(session: nox.Session) -> None:
    """Times the recipes against their peers. Arguments go to benchmarks/run.py."""
    session.run(sys.executable, "benchmarks/run.py", *(session.posargs or RECIPES))


@nox.session(default=False)
def fit(session: nox.Session) -> None:
    """Presets at the real sizes against `plan`. Arguments go to benchmarks/fit.py."""
    session.run(sys.executable, "benchmarks/fit.py", *(session.posargs or ["ocr-qlora", "ocr-lora"]))


@nox.session(default=False)
def generation(session: nox.Session) -> None:
    """Times the decoding steps of the full-size OCR model. Arguments go to benchmarks/generation.py."""
    session.run(sys.executable, "benchmarks/generation.py", *session.posargs, env=HUGE_PAGES)


@nox.session(default=False)
def reading(session: nox.Session) -> None:
    """Times granite-docling on real pages. Arguments go to benchmarks/reading.py."""
    session.run(sys.executable, "benchmarks/reading.py", *session.posargs, env=HUGE_PAGES)


@nox.session(default=False)
def fields(session: nox.Session) -> None:
    """granite-docling learns the fields of real receipts. Arguments go to benchmarks/fields.py."""
    session.run(sys.executable, "benchmarks/fields.py", *session.posargs)


@nox.session(default=False)
def saving(session: nox.Session) -> None:
    """How long training waits for a checkpoint of 2 GB."""
    session.run(sys.executable, "benchmarks/saving.py")


@nox.session(default=False)
def growth(session: nox.Session) -> None:
    """Start-up with a million rows, and memory over a long run."""
    session.run(sys.executable, "benchmarks/growth.py")


@nox.session(default=False)
def preference(session: nox.Session) -> None:
    """`pairs` and DPO against more supervised tuning. Arguments go to benchmarks/preference.py."""
    session.run(sys.executable, "benchmarks/preference.py", *(session.posargs or ["ocr"]))


@nox.session(default=False, venv_backend="venv")
def grpo(session: nox.Session) -> None:
    """A step of GRPO against TRL's, in an environment of its own. Arguments go to benchmarks/grpo.py."""
    session.install("--editable", ".[dev]", TRL)
    session.run("python", "benchmarks/grpo.py", *(session.posargs or ["speed"]), env=HUGE_PAGES)


@nox.session(default=False)
def manual(session: nox.Session) -> None:
    """Runs the commands in the docs with the tiny models, and checks their links and flags."""
    session.run(sys.executable, "-m", "pytest", "tests/manual", *session.posargs)


@nox.session(default=False, venv_backend="venv")
def real(session: nox.Session) -> None:
    """Tunes and serves models with real weights, in an environment of its own."""
    session.install("--editable", ".[dev]", "transformers[serving]")
    session.run("python", "-m", "pytest", "tests/real", "-rP", *session.posargs)


@nox.session(default=False, venv_backend="venv")
def serving(session: nox.Session) -> None:
    """Asks `transformers serve` on loopback for the answers of exports, in an environment of its own."""
    session.install("--editable", ".[dev]", "transformers[serving]")
    session.run("python", "-m", "pytest", "tests/serving", "-rP", *session.posargs, env={"OMP_NUM_THREADS": "1"})


@nox.session(default=False, venv_backend="venv")
def browser(session: nox.Session) -> None:
    """Works through a review page in the `chromium` on PATH, in an environment of its own."""
    session.install("--editable", ".[dev]", "playwright")
    session.run("python", "-m", "pytest", "tests/browser", *session.posargs, env={"OMP_NUM_THREADS": "1"})


@nox.session(default=False, venv_backend="venv")
def peers(session: nox.Session) -> None:
    """Compares DPO's, SimPO's and GRPO's loss and gradients with TRL's, in an environment of its own."""
    session.install("--editable", ".[dev]", TRL)
    session.run("python", "-m", "pytest", "tests/peers", *session.posargs, env={"OMP_NUM_THREADS": "1"})


@nox.session(default=False)
def package(session: nox.Session) -> None:
    """Installs the last commit as a wheel, then from its git URL, outside the checkout, and runs the demo."""
    with tempfile.TemporaryDirectory() as name, session.chdir(name):
        folder = Path(name)
        python, command = (str(folder / "venv/bin" / program) for program in ("python", "tunebook"))
        session.run("git", "clone", "--quiet", str(ROOT), "clone")
        session.run(sys.executable, "-m", "venv", "venv")
        session.run(python, "-m", "pip", "wheel", "--quiet", "--no-deps", "./clone")
        wheel = next(folder.glob("*.whl"))
        if stray := [entry for entry in zipfile.ZipFile(wheel).namelist() if not entry.startswith("tunebook")]:
            session.error(f"the wheel would put {stray[0]} into site-packages")
        for number, origin in enumerate([str(wheel), f"git+{ROOT.as_uri()}"]):
            session.run(python, "-m", "pip", "install", "--quiet", origin)
            session.run(command, "glm4v_moe", "--save", f"run-{number}")
            if json.loads((folder / f"run-{number}/eval.json").read_text())["exact_match"] < 90:
                session.error(f"the demo did not learn when installed from {origin}")
            session.run(python, "-m", "pip", "uninstall", "--quiet", "--yes", "tunebook")
