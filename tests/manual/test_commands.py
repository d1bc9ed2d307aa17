"""Runs the commands and the Python of each page in order, with the tiny models, and follows its links."""

import importlib
import io
import json
import re
import shlex
import shutil
import subprocess
import sys
import tomllib

import pytest
from PIL import Image

import tunebook
from tests.helpers import ROOT, Recipe, noise, write_lines
from tunebook.cli.command import main

PAGES = [
    ROOT / "README.md",
    ROOT / "core/README.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("recipes/*/README.md")),
]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
# Each has a session of its own, or is no command.
ELSEWHERE = (
    "bash ~/mine/run.sh",
    "cp -r recipes/",
    "transformers serve",
    "pip install 'transformers",
    "cd ",
    "export ",
)


def blocks(page):
    return re.findall(r"^```(bash|python)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(block):
    """Of a Slurm script, what it runs. A block of flags is a fragment."""
    block = re.sub(r"(?s)^#!.*exec (.*)'", r"\1", block.replace("\\\n", " ")).replace("/shared/", "")
    lines = [part.strip() for line in block.splitlines() for part in line.split("&&")]
    return [line for line in lines if line and not line.startswith(("#", "--"))]


def write_inputs(recipe, folder):
    """Every file that the pages name, in the recipe's own format."""
    pictures = ["cat.jpg", "shirt.jpg", "a.png", "scans/a.png", "inbox/a.png", "new-photos/a.png", "export/a.png"]
    classes = [f"{name}/{kind}/{n}.png" for name in ("photos", "clothing10") for kind in "ab" for n in range(20)]
    for seed, name in enumerate([*pictures, *classes]):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        noise(folder / name, 64 + seed, 64)
    Image.open(folder / "a.png").save(folder / "letter.pdf")
    shutil.copytree(folder / "photos", folder / "cifar100-1k", dirs_exist_ok=True)
    (folder / "train.csv").write_text("image,label\nphotos/a/0.png,a\nphotos/b/0.png,b\n")
    (folder / "parts.csv").write_text(
        "image,label\n" + "".join(f"photos/a/{n}.png,{'a;b'[: 1 + n % 2 * 2]}\n" for n in range(10))
    )
    lines = "".join(
        f'<TextLine ID="l{n}" HPOS="0" VPOS="{20 * n}" WIDTH="60" HEIGHT="20"><String CONTENT="a"/></TextLine>'
        for n in range(2)
    )
    for name, seed in (("a", 70), ("b", 71)):
        noise(folder / f"export/{name}.png", seed, 64)
        (folder / f"export/{name}.xml").write_text(
            f'<alto xmlns="http://www.loc.gov/standards/alto/ns-v4#"><Layout><Page WIDTH="{seed}" HEIGHT="64">'
            f"<PrintSpace><TextBlock>{lines}</TextBlock></PrintSpace></Page></Layout></alto>"
        )

    for name, kind in (("train.jsonl", "a"), ("test.jsonl", "b")):
        rows = [{"image": f"photos/{kind}/{n}.png"} for n in range(20)]
        text = {"text": "Total"} if recipe == "deepseek_ocr2" else {"question": "What is this?", "answer": "A cat."}
        write_lines(folder / name, [row | text for row in rows])
    questions = [{"id": "1", "question": "Where?", "answers": [{"text": "Oslo", "answer_start": 3}]}]
    squad = json.dumps({"data": [{"title": "Oslo", "paragraphs": [{"context": "In Oslo.", "qas": questions}]}]})
    (folder / "bucket/squad").mkdir(parents=True, exist_ok=True)
    for name in ("train-v1.1", "dev-v1.1", "train-v1.1-first44", "xquad.en"):
        for place in (folder, folder / "bucket/squad"):
            (place / f"{name}.json").write_text(squad.replace("Where?", f"Where in {name}?"))


class Reader:
    """Someone who types a page's commands, but for a step or two and on a tiny model."""

    def __init__(self, folder):
        self.folder, self.recipe = folder, None

    def turn_to(self, recipe):
        """A page may use a run of the recipe that it does not train itself."""
        if recipe != self.recipe:
            self.recipe = recipe
            shutil.rmtree(self.folder / "runs", ignore_errors=True)
            write_inputs(recipe, self.folder)

    def tiny(self):
        if not (base := self.folder / f"tiny-{self.recipe}").exists():
            self.train("tiny", self.folder / "runs/for-its-base")
            shutil.copytree(self.folder / "runs/for-its-base/tiny-base", base)
        return base

    def train(self, load, save):
        data = {"luke_squad": ["train-v1.1.json", "dev-v1.1.json"], "vision_petl": ["photos", "photos"]}
        training, test = data.get(self.recipe, ["train.jsonl", "test.jsonl"])
        flags = ["--lora-rank", 2, "--max-new-tokens", 8] * (self.recipe not in data)
        flags += ["--data-path", training, "--eval-data-path", test, "--train-iters", 1, "--save", save]
        Recipe(self.recipe)("--load", load, flags)

    def require_runs(self, words):
        for word in words:
            run = re.match(r"runs/(mine|old|other)(?![-\w])|their-adapter", word)
            if run and not (self.folder / run[0]).exists():
                self.train("tiny", run[0])
            if "/checkpoints/step-" in word:
                shutil.copytree(max((self.folder / word).parent.iterdir()), self.folder / word)

    def run_recipe(self, recipe, words):
        self.turn_to(recipe)
        verb = words.pop(0) if words and not words[0].startswith("-") else "train"
        if verb == "compare" and recipe != "vision_petl":
            small = ["--load", "tiny", "--train-iters", "1", "--max-new-tokens", "8", "--device", "cpu"]
            return self.run_tunebook([recipe, verb, *words, *small, "--lrs", "1e-3", "--seeds", "1"])
        if verb in ("diff", "doctor"):
            return self.run_tunebook([recipe, verb, *words])
        words = [word.replace("obs://bucket", str(self.folder / "bucket")) for word in words]
        given = {flag: words[at + 1] for at, flag in enumerate(words[:-1]) if flag.startswith("--")}
        self.require_runs([given.get("--load", "")])
        config = importlib.import_module(f"tunebook.recipes.{recipe}.config").Config
        more = ["--max-new-tokens", "8"] * (hasattr(config, "max_new_tokens") and verb != "export")
        if "--checkpoint-url" in given:
            shutil.copytree(self.tiny(), given["--checkpoint-url"])
        elif not ((self.folder / given.get("--load", "-")).exists() or "--predictions" in given):
            more += ["--load", "tiny"]
        if verb in ("train", "compare") and words:
            words = re.sub(r"\0--epochs\0[^\0]*", "", "\0".join(words)).split("\0")
        more += ["--train-iters", "2"] * (verb in ("train", "compare"))
        more += ["--train-questions", "1"] * ("--train-questions" in given)
        more += ["--method", "linear", "--lrs", "1e-3", "--seeds", "1"] * (verb == "compare")
        if "--cp-size" in given:  # It takes that many devices.
            verb, more = "plan", [*more, "--world-size", "8", "--device-memory-gib", "80", "--cp-size", "2"]
        (Recipe(recipe).may_cut_off if verb == "predict" else Recipe(recipe))(verb, words, more)

    def run_tunebook(self, words):
        self.turn_to(self.recipe or "luke_squad")
        self.require_runs(words)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "argv", ["tunebook", *(word.replace("~", str(self.folder)) for word in words)])
            assert main() == 0

    def run_line(self, line):
        print("$", line)
        if line.startswith(("'", *ELSEWHERE)) or re.search(
            "--server |runs/(served|guessing|colours|fields)|llama|gguf", line
        ):
            return
        words = shlex.split(line, comments=True)
        if script := re.fullmatch(r"bash recipes/(\w+)/run.sh", " ".join(words[:2])):
            if script[1] != "mine":
                self.run_recipe(script[1], words[2:])
        elif words[0] == "tunebook":
            self.run_tunebook(words[1:])
        elif words[:2] == ["bash", "tests/run.sh"]:
            subprocess.run([sys.executable, "-m", "nox", "--list", *words[2:]], cwd=ROOT, check=True)
        elif words[0] == "python":
            usage = subprocess.check_output([sys.executable, words[1], "--help"], cwd=ROOT, text=True)
            assert all(word in usage for word in words[2:] if re.fullmatch(r"[-a-z_]+", word))
        elif "pip" in words[0]:
            extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
            assert re.fullmatch(r"\.\[(\w+)]", words[-1])[1] in extras
        else:
            assert words[0] == "cat" and (self.folder / words[1]).is_file()

    def run_python(self, code, monkeypatch):
        train = tunebook.train
        if named := re.search(r'tunebook.train\("(\w+)"', code):
            self.turn_to(named[1])
        small = {"load": "tiny", "train_iters": 2, "max_new_tokens": 8, "device": "cpu"}
        monkeypatch.setattr(tunebook, "train", lambda recipe, **settings: train(recipe, **settings | small))
        exec(code, {})


@each_page
def test_its_commands_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n/exit\n"))
    reader = Reader(tmp_path)
    for language, block in blocks(page):
        if language == "bash":
            for line in commands(block):
                reader.run_line(line)
        elif block.startswith(
            "import tunebook"
        ):  # The others are parts of a recipe's code, or have a test of their own.
            reader.run_python(block, monkeypatch)


@each_page
def test_its_links_lead_somewhere(page):
    for target, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", re.sub(r"(?s)```.*?```", "", page.read_text())):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


@each_page
def test_its_flags_and_sessions_exist(page):
    code = "".join(
        path.read_text() for name in ("core", "recipes", "src", "benchmarks") for path in ROOT.glob(f"{name}/**/*.py")
    )
    text = re.sub(r"(?s)```.*?```", "", page.read_text())
    foreign = {"enable_mixed_moe_lora_format", "lora_modules", "na_prob_file"}  # vLLM's and the SQuAD script's
    for name in {flag.replace("-", "_") for flag in re.findall(r"(?<![\w-])--(?:no-)?([a-z][\w-]*)", text)} - foreign:
        assert re.search(rf"    {name}: |--(no-)?{name.replace('_', '-')}\b", code), name
    for session in re.findall(r"(?<=[ `])-s (\w+)", text):
        assert f"def {session}(" in (ROOT / "noxfile.py").read_text() or (ROOT / "tests" / session).is_dir()
