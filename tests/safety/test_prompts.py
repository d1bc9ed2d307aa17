"""A model is run as it was trained: by `predict`, by its hub id, and by transformers from its export's files alone."""

import shutil

import pytest
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

import tunebook
from tests.helpers import edit_json, noise, read_json, read_lines, write_lines
from tests.safety.hooks import contents
from tunebook.conversations.answers import split_reasoning

SYSTEM = 'See https://shop.example/find?keyword=a, "{{ x }}" -%}\n{#- End. -#}\n\\ \U0001f600'


def prompt_of(predictor, asked, picture):
    """The tokens that tunebook gives the model."""
    return predictor._open([{"query": asked, "images": [str(picture)]}]).load(0, 0).input_ids.tolist()


def stock_inputs(folder, picture, *texts, before=(), **options):
    content = [{"type": "image", "image": Image.open(picture)}, *({"type": "text", "text": text} for text in texts)]
    return AutoProcessor.from_pretrained(folder).apply_chat_template(
        [*before, {"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        **options,
    )


def with_fields(job, name, *fields):
    rows = read_lines(job.data)
    return write_lines(job.data.with_name(name), [row | fields[n % len(fields)] for n, row in enumerate(rows)])


def test_transformers_needs_only_the_image_and_the_question(glm, tmp_path, hub):
    run, picture = tmp_path / "run", noise(tmp_path / "large.png", 200, 150)
    shaping = ["--system", SYSTEM, "--no-thinking", "--max-pixels", 56 * 56, "--video-fps", 1, "--video-max-frames", 8]
    glm(run, shaping, glm.scored, "--train-iters", 2)
    model = tunebook.load(run, device="cpu")
    assert model._config.system == SYSTEM
    inputs, processor = stock_inputs(run / "export", picture, "Which?"), AutoProcessor.from_pretrained(run / "export")
    assert inputs["input_ids"].tolist() == [prompt_of(model, "Which?", picture)]
    assert inputs["input_ids"].eq(processor.image_token_id).sum() <= 4
    assert (processor.video_processor.fps, processor.video_processor.max_duration) == (1, 8)
    tokens = AutoModelForImageTextToText.from_pretrained(run / "export").generate(**inputs)[0]
    answer = processor.decode(tokens[inputs["input_ids"].shape[1] :])
    assert split_reasoning(answer)[1] == model.predict("Which?", images=picture)["prediction"]

    own = stock_inputs(run / "export", picture, "a", before=[{"role": "system", "content": "B"}], enable_thinking=True)
    assert own["input_ids"].tolist() == [
        prompt_of(tunebook.load(run, device="cpu", system="B", thinking=True), "a", picture)
    ]
    assert "<|system|>" not in glm.recipe("check", "--load", run, "--question", "a", "--system", "")

    before = contents(run / "export")
    glm.recipe("export", "--load", run)
    assert contents(run / "export") == before

    for branch in ("main", "master"):
        hub.publish("me/tuned", run / "export", branch)
    for name in ("me/tuned", "modelscope://me/tuned"):
        glm.recipe("eval", "--load", name, glm.scored, "--save", tmp_path / "out")
        assert read_json(tmp_path / "out/eval.json")["loss"] == pytest.approx(read_json(run / "eval.json")["loss"])
    assert tunebook.load("me/tuned", device="cpu")._config.max_pixels == 56 * 56
    inside = ["--checkpoint-url", run, "--load", "export", "--question", "a"]
    assert "find?keyword=a" in glm.recipe("check", inside)


@pytest.mark.parametrize(
    "written",
    [
        "\n<think>why</think>\nYes<|user|>",
        "Yes",
        "<think>cut off",
        "a</think>b</think> <|begin_of_box|>c<|observation|>",
    ],
)
def test_a_server_sets_the_reasoning_apart_as_predict_does(glm_export, written):
    tokenizer = AutoProcessor.from_pretrained(glm_export).tokenizer
    parsed = tokenizer.parse_response(tokenizer.encode(written), prefix=tokenizer.encode("a<|assistant|>\n"))
    assert parsed["content"] == split_reasoning(written.removesuffix("<|user|>").removesuffix("<|observation|>"))[1]


@pytest.fixture(scope="module")
def glm_export(tmp_path_factory):
    from tunebook.recipes.glm4v_moe import config
    from tunebook.recipes.glm4v_moe.model import serving, tiny

    (processor := tiny.tiny_processor()).save_pretrained(folder := tmp_path_factory.mktemp("processor"))
    serving.write_run_settings(folder, processor, config.Config())
    return folder


def test_what_every_row_of_glm_used_is_the_default(glm, tmp_path):
    run, picture = tmp_path / "run", glm.data.with_name("0.png")
    own = with_fields(glm, "own.jsonl", {"system": "Be brief.", "enable_thinking": False, "max_pixels": 3136})
    glm(run, "--data-path", own, glm.scored, "--train-iters", 1, "--lora-rank", 2)
    model = tunebook.load(run, device="cpu")
    assert (model._config.system, model._config.thinking, model._config.max_pixels) == ("Be brief.", False, 3136)
    assert stock_inputs(run / "export", picture, "a")["input_ids"].tolist() == [prompt_of(model, "a", picture)]
    assert 'system: "Be brief."' in (run / "export/README.md").read_text()
    # The held-out rows had neither, and were scored as these are.
    glm.recipe("eval", "--load", run / "checkpoints/step-1", "--eval-data-path", own, "--save", tmp_path / "out")
    assert read_json(tmp_path / "out/eval.json")["loss"] == pytest.approx(read_json(run / "eval.json")["loss"])


def test_glm_asks_for_one_of_several(glm, tmp_path):
    run, picture = tmp_path / "run", glm.data.with_name("0.png")
    own = with_fields(
        glm,
        "own.jsonl",
        *({"system": text, "enable_thinking": text == "A", "max_pixels": 100 * ord(text)} for text in "AB"),
    )
    flags = ["--data-path", own, "--train-iters", 1]
    assert 'several values of --system: "A", "B"' in glm(run, flags, glm.scored, status=2)
    glm(run, flags, "--eval-data-path", own)
    asking = ["predict", "--load", run, "--question", "a", "--save", tmp_path / "out"]
    assert "Choose with --thinking or --no-thinking" in glm.recipe.refuses(asking, "--system", "A")
    assert "Choose with --system" in glm.recipe.refuses(asking, "--thinking")
    glm.recipe(asking, "--system", "A", "--thinking")
    glm.recipe("predict", "--load", run / "export", "--data-path", own, "--save", tmp_path / "out")
    with pytest.raises(Exception, match="several system prompts"):
        stock_inputs(run / "export", picture, "a", enable_thinking=False)
    assert """load(".", system='A', thinking=False)""" in (run / "export/README.md").read_text()


def test_ocr_takes_its_rows_prompt_or_asks(jobs, tmp_path):
    ocr, picture = jobs("deepseek_ocr2"), tmp_path / "data/0.png"
    spellings = with_fields(ocr, "one.jsonl", {"prompt": "Read the total."}, {"prompt": "<image>Read the total. "})
    ocr(tmp_path / "one", "--data-path", spellings, "--train-iters", 1)
    assert "Read the total." in ocr.recipe("check", "--load", tmp_path / "one", "--images", picture)
    processor = AutoProcessor.from_pretrained(tmp_path / "one/export")
    for content in ([{"type": "image"}], "<image>\n", "<image>Read the total."):
        text = processor.apply_chat_template([{"role": "user", "content": content}], tokenize=False)
        assert text == processor.tokenizer.bos_token + "<image>\nRead the total."
    markup = processor.tokenizer.encode(f"<td>a</td>{processor.tokenizer.eos_token}", add_special_tokens=False)
    assert len(markup) == 4 and processor.decode(markup, skip_special_tokens=True) == "<td>a</td>"

    several = with_fields(ocr, "two.jsonl", {"prompt": "plain"}, {"prompt": "markdown"})
    ocr(tmp_path / "two", "--data-path", several, "--train-iters", 1)
    printed = ocr.recipe.refuses("predict", "--load", tmp_path / "two", "--images", picture, "--save", tmp_path / "out")
    assert '"markdown", "plain". Choose with --prompt' in printed and "loading weights" not in printed
    assert tunebook.load(tmp_path / "two", device="cpu").predict(picture, prompt="plain")["pages"]

    ocr(
        tmp_path / "some", "--data-path", with_fields(ocr, "some.jsonl", {"prompt": "markdown"}, {}), "--train-iters", 1
    )
    assert "Free OCR." in ocr.recipe("check", "--load", tmp_path / "some", "--images", picture)


def test_a_finished_run_takes_no_other_prompt_and_a_checkpoint_keeps_its_own(glm, tmp_path):
    run, flags = tmp_path / "run", ["--train-iters", 2, "--keep-checkpoints", 0]
    glm(run, flags, "--system", "OLD", "--stop-at-step", 1)
    glm(run, flags, "--system", "MIDDLE")
    before = contents(run / "export")
    assert 'with --system "MIDDLE", so no step is left' in glm(run, flags, "--system", "NEW", status=2)
    assert '--system stays "MIDDLE"' in glm(run, flags) and b"MIDDLE" in before["chat_template.jinja"]
    assert contents(run / "export")["chat_template.jinja"] == before["chat_template.jinja"]
    glm(run, flags, "--max-new-tokens", 5)
    assert read_json(run / "export/generation_config.json")["max_new_tokens"] == 5

    assert "OLD" in glm.recipe("check", "--load", run / "checkpoints/step-1", "--question", "a")
    glm.recipe("export", "--load", run / "checkpoints/step-1", "--save", tmp_path / "early")
    assert "OLD" in (tmp_path / "early/chat_template.jinja").read_text()


def test_a_prompt_that_an_earlier_version_recorded_with_a_part_hidden_is_asked_for(glm, tmp_path):
    run, system = tmp_path / "run", "See https://shop.example/?keyword=a now"
    glm(run, "--system", system, "--train-iters", 1)
    shutil.rmtree(run / "export")
    edit_json(run / "args.json", lambda args: args["settings"].update(system=system.replace("=a", "=***")))
    edit_json(run / "args.json", lambda args: args.pop("recipe"))
    assert "Choose with --system" in glm.recipe.refuses(
        "predict", "--load", run, "--question", "a", "--save", tmp_path / "a"
    )
    assert "Give that flag again" in glm(run, "--train-iters", 1, status=2)
    glm(run, "--system", system, "--train-iters", 1)
    assert system in glm.recipe("check", "--load", run, "--question", "a")


def test_a_run_resumes_with_the_defaults_that_it_began_with(glm, tmp_path):
    run = tmp_path / "run"
    glm(run, "--stop-at-step", 1, "--weight-decay", 0.5)
    edit_json(run / "args.json", lambda args: args["settings"].update(lr_schedule="constant"))  # as another default
    assert '--lr-schedule stays "constant"' in glm(run, "--stop-at-step", 2)
    assert '--lr-schedule stays "constant"' in glm(run)
    assert [line["lr"] for line in read_lines(run / "metrics.jsonl")][1:] == [1e-3] * 5
    assert read_json(run / "args.json")["settings"]["weight_decay"] == 0
