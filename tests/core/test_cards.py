"""Model cards: their lines run and give `predict`'s answers, they stay true, and they leave the user's README alone."""

import contextlib
import json
import shlex
import shutil

import pytest
import yaml
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from PIL import ExifTags, Image
from transformers import AutoProcessor

from tests.helpers import Recipe, edit_json, noise, predictions, read_json, write_six_rows
from tunebook.recipes.deepseek_ocr2.config import Config as OcrConfig
from tunebook.recipes.deepseek_ocr2.data import Pages
from tunebook.recipes.deepseek_ocr2.inputs.pages import FORMAT
from tunebook.recipes.deepseek_ocr2.model.tiny import tiny_processor
from tunebook.recipes.glm4v_moe.config import Config as GlmConfig
from tunebook.recipes.glm4v_moe.data import Conversations
from tunebook.recipes.glm4v_moe.inputs.reader import open_questions
from tunebook.weights.card import Card, add_scores

GLM, OCR, LUKE, PETL = map(Recipe, ("glm4v_moe", "deepseek_ocr2", "luke_squad", "vision_petl"))
HOSTILE = 'It\'s "odd" {0} $(x) `y` \\ é|\n```\n---\n<!-- end of scores -->\u2028<b>'
NO_SCORES = "No scores are recorded"


def card_of(folder):
    return (folder / "README.md").read_text(encoding="utf-8")


def blocks(folder, language):
    return [token.content for token in MarkdownIt().parse(card_of(folder)) if token.info == language]


def command(folder, *start):
    return next(words for words in map(shlex.split, blocks(folder, "bash")) if words[: len(start)] == [*start])


def printed_by(folder, marker, picture, tokens=None):
    """Runs the card's block that holds `marker`, in the card's folder. Its prompt must be `tokens`, if given."""
    [code] = [block for block in blocks(folder, "python") if marker in block]
    for name in ("a.png", "page.png", "scan.pdf"):
        code = code.replace(json.dumps(name), repr(str(picture)))
    printed = []
    names = {"print": printed.append}
    with contextlib.chdir(folder):
        exec(code, names)
    if tokens is not None:  # A barely trained model gives one answer to many prompts.
        assert names["inputs"]["input_ids"].tolist() == [tokens.tolist()]
    return "".join(map(str, printed))


def follow(folder, recipe):
    """Runs the card's first `tunebook` command."""
    with contextlib.chdir(folder):
        recipe(command(folder, "tunebook", recipe.name)[2:])


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_six_rows(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def picture(tmp_path_factory):
    """As a phone stores it: on its side."""
    path, exif = noise(tmp_path_factory.mktemp("picture") / "large.png", 200, 150), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.open(path).save(path.with_suffix(".jpg"), exif=exif)
    return path.with_suffix(".jpg")


def train(recipe, data, run, *flags):
    rows = ["--data-path", data[recipe.name], "--eval-data-path", data[recipe.name], "--max-samples", 2]
    short = ["--train-iters", 2, "--global-batch-size", 2, "--lr", 1e-2, "--no-eval-first"]
    return recipe("--load", "tiny", rows, short, *flags, "--save", run)


def predicted(recipe, run, out, *flags):
    recipe.may_cut_off("predict", "--load", run, *flags, "--save", out)
    return predictions(out)[0]


@pytest.fixture(scope="module")
def glm_run(data, tmp_path_factory):
    run = tmp_path_factory.mktemp("glm") / "run"
    shaping = ["--system", HOSTILE, "--no-thinking", "--max-pixels", 56 * 56, "--max-new-tokens", 8]
    train(GLM, data, run, "--lora-rank", 2, shaping)
    return run


@pytest.fixture(scope="module")
def finished(data, tmp_path_factory):
    run = tmp_path_factory.mktemp("petl") / "run"
    train(PETL, data, run, "--method", "lora", "--save-interval", 1, "--no-eval-each-epoch")
    return run


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def test_glm_lines_give_the_answer_of_predict(glm_run, picture, tmp_path):
    expected = predicted(GLM, glm_run, tmp_path, "--question", "What is it?", "--images", picture)
    config = GlmConfig(question="What is it?", images=(picture,), system=HOSTILE, thinking=False, max_pixels=56 * 56)
    processor = AutoProcessor.from_pretrained(glm_run / "tiny-base")
    tokens = Conversations(open_questions(config), processor, config, training=False).load(0, 0).input_ids
    follow(glm_run / "export", GLM)
    for folder in (glm_run / "export", glm_run / "merged"):
        assert printed_by(folder, "AutoProcessor", picture, tokens) == expected != ""
    assert printed_by(glm_run / "export", "tunebook.load", picture) == expected
    assert NO_SCORES in card_of(glm_run / "merged") and NO_SCORES not in card_of(glm_run / "export")


def test_glm_servers_get_the_runs_limits(glm_run):
    size = {"shortest_edge": 2 * 28 * 28, "longest_edge": 2 * 56 * 56}
    stock, vllm = (command(glm_run / "export", server, "serve") for server in ("transformers", "vllm"))
    assert not any(word.startswith("{") for word in stock)
    # For an adapter, vLLM reads the base's template and processor.
    module, processor = (json.loads(word) for word in vllm if word.startswith("{"))
    assert processor == {"size": size} and "--chat-template" in vllm
    assert vllm[vllm.index("--mm-encoder-tp-mode") + 1] == "data"
    assert module["is_3d_lora_weight"] and "--enable-mixed-moe-lora-format" in vllm


def test_a_card_is_fit_to_publish(glm_run, data):
    folder, text = glm_run / "export", card_of(glm_run / "export")
    assert ModelCard(text).data.to_dict() == {
        "library_name": "peft",
        "pipeline_tag": "image-text-to-text",
        "tags": ["tunebook"],
    }
    assert str(glm_run.parent.parent) not in text and f"`{data[GLM.name].name}`" in text
    assert yaml.safe_load(blocks(folder, "yaml")[0])["system"] == HOSTILE
    assert "<b>" not in MarkdownIt().render(text)
    for code in blocks(folder, "python"):
        compile(code, "card", "exec")
    low, high = read_json(glm_run / "eval.json")["intervals"]["exact_match"]
    assert f"| `exact_match` | 0 | {low:.4g} to {high:.4g} |" in text


@pytest.mark.parametrize(
    "flags", [["--lora-rank", 2], pytest.param(["--no-repeat-ngram-size", 2], marks=pytest.mark.scale)]
)
def test_ocr_lines_give_the_answer_of_predict(data, picture, tmp_path, flags):
    train(OCR, data, tmp_path / "run", "--prompt", HOSTILE, "--max-new-tokens", 8, flags)
    expected = predicted(OCR, tmp_path / "run", tmp_path / "out", "--images", picture)
    config, processor = OcrConfig(images=(picture,), prompt=HOSTILE), tiny_processor()
    tokens = Pages(FORMAT.open_unlabelled(config), processor, config, training=False).load(0, 0).input_ids
    assert printed_by(tmp_path / "run/export", "AutoProcessor", picture, tokens) == expected != ""
    assert printed_by(tmp_path / "run/export", "tunebook.load", picture) == expected.strip()


@pytest.mark.scale
def test_a_merged_4_bit_run_has_no_scores_and_a_whole_one_loads_by_itself(data, picture, tmp_path):
    flags = ["--tiny-model", "dense", "--min-pixels", 224 * 224, "--max-new-tokens", 8]
    train(GLM, data, tmp_path / "full", flags)
    expected = predicted(GLM, tmp_path / "full", tmp_path / "out", "--question", "What is it?", "--images", picture)
    assert printed_by(tmp_path / "full/export", "AutoProcessor", picture) == expected

    train(GLM, data, tmp_path / "small", flags, "--lora-rank", 2, "--quantize", "nf4", "--merge")
    assert NO_SCORES in card_of(tmp_path / "small/export") and not (tmp_path / "small/eval.json").exists()


def test_luke_lines(data, tmp_path):
    train(LUKE, data, tmp_path / "run")
    LUKE("export", "--load", tmp_path / "run", "--save", tmp_path / "again")
    assert card_of(tmp_path / "again") == card_of(tmp_path / "run/export") and "`f1`" in card_of(tmp_path / "again")
    asked = ["--question", "Who sailed to Oslo?", "--context", "Ada Lovelace sailed to Oslo in 1840."]
    expected = predicted(LUKE, tmp_path / "run", tmp_path / "out", asked)
    assert printed_by(tmp_path / "again", "tunebook.load", None) == expected
    printed_by(tmp_path / "again", "AutoTokenizer", None)


def test_vision_lines(run, picture, tmp_path):
    expected = predicted(PETL, run, tmp_path / "out", "--images", picture)
    PETL("export", "--load", run, "--merge")
    assert printed_by(run / "export", "tunebook.load", picture) == expected
    assert printed_by(run / "merged", "AutoImageProcessor", picture) == expected
    assert "There are 2: `a`, `b`." in card_of(run / "merged")


def test_the_lines_of_a_multi_label_model_use_its_threshold(data, picture, tmp_path):
    train(PETL, data, tmp_path / "run", "--multi-label", "--threshold", 0.01)
    PETL("export", "--load", tmp_path / "run", "--merge")
    assert printed_by(tmp_path / "run/merged", "AutoImageProcessor", picture) == "['a', 'b']"


def test_scores_go_only_with_their_weights(run, tmp_path):
    def exported(load, *flags):
        PETL("export", "--load", load, *flags, "--save", tmp_path / "out")
        return card_of(tmp_path / "out")

    assert "`top1`" in exported(run / "checkpoints/step-2") and "`top1`" in exported(run / "export")
    assert NO_SCORES in exported(run / "checkpoints/step-1")
    assert NO_SCORES in exported(run, "--allow-other-base")
    PETL("export", "--load", run / "checkpoints/step-1", "--save", run / "export")
    assert NO_SCORES in card_of(run / "export") and NO_SCORES in exported(run)


def test_the_settings_are_the_runs_and_a_first_release_run_exports(run):
    def as_released(args):
        for key in ("files", "loaded", "changes", "eval_sets", "adapted_fingerprint", "recipe", "file_names"):
            args.pop(key, None)
        for key in ("more_data_paths", "more_eval_data_paths", "white_level"):
            args["settings"].pop(key, None)
        args["settings"]["data_path"] = "s3://user:secret@bucket/private/rows.jsonl?token=secret"

    for folder in (run, run / "export"):
        edit_json(folder / "args.json", as_released)
    edit_json(run / "eval.json", lambda scores: scores.pop("intervals"))
    (run / ".tunebook-results").unlink()
    (run / "export/README.md").write_text("mine")
    assert "stays as it is" in PETL("export", "--load", run) and card_of(run / "export") == "mine"

    PETL("export", "--load", run, "--merge", "--seed", 7)
    text = card_of(run / "merged")
    assert "seed: 42" in text and NO_SCORES in text
    assert "`rows.jsonl`" in text and "secret" not in text and "private" not in text

    PETL("export", "--load", run, "--save", run.parent / "again")
    assert "| Score | Value |\n" in card_of(run.parent / "again")
    (run / "metrics.jsonl").write_text('{"step": 1, "eval/top1": 50}\n')  # so eval.json is left from step 1
    PETL("export", "--load", run, "--save", run.parent / "again")
    assert NO_SCORES in card_of(run.parent / "again")


@pytest.mark.parametrize("form", ["edited", "link", "folder", "not text"])
def test_the_users_readme_stays(run, form):
    path, text = run / "export/README.md", card_of(run / "export")
    path.unlink()
    {
        "edited": lambda: path.write_text(text.replace("## Use", "## Usage")),
        "link": lambda: path.symlink_to("nowhere"),
        "folder": path.mkdir,
        "not text": lambda: path.write_bytes(b"\xff\xfe"),
    }[form]()
    before = path.lstat()
    assert "stays as it is" in PETL("export", "--load", run)
    add_scores(run / "export", {"top1": 1.0}, {})
    assert (path.lstat().st_ino, path.lstat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)


def test_our_card_goes_before_the_weights_change(run, monkeypatch):
    monkeypatch.setattr("tunebook.recipes.vision_petl.export.write_card", lambda *_: None)  # as in a released recipe
    PETL("export", "--load", run / "checkpoints/step-1", "--save", run / "export")
    add_scores(run / "export", {"top1": 1.0}, {})
    assert not (run / "export/README.md").exists()


def test_a_hub_id_is_the_base_model(run, hub):
    hub.publish("maker/backbone", run / "tiny-base")
    edit_json(run / "export/tuning.json", lambda tuning: tuning.update(base_model_name_or_path="maker/backbone"))
    PETL("export", "--load", run, "--merge")
    described = ModelCard(card_of(run / "merged")).data
    assert (described.base_model, described.base_model_relation) == ("maker/backbone", "finetune")


def test_names_stay_text(run):
    add_scores(run / "export", {HOSTILE: 1.0, "nothing": None}, {})
    add_scores(run / "export", {HOSTILE: 2.0}, {HOSTILE: [1.5, 2.5]})
    page = MarkdownIt().enable("table").render(card_of(run / "export"))
    assert page.count("<td") == 3 and ">1.5 to 2.5<" in page and "<b>" not in page
    assert [token.type for token in MarkdownIt().parseInline(Card.code("`<b>``"))[0].children] == ["code_inline"]
    line = Card.shell(["echo", {"text": HOSTILE}]).split("\n")[1]
    assert json.loads(shlex.split(line)[1]) == {"text": HOSTILE}
