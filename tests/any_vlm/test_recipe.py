"""Rows, refusals, the verbs, and copies, on the tiny model."""

import re
import shutil
from decimal import Decimal

import pyarrow.parquet
import pytest
import torch
import transformers
from markdown_it import MarkdownIt
from PIL import Image
from torch.nn.functional import cross_entropy

import tunebook
from tests.any_vlm import families
from tests.helpers import (
    ROOT,
    Recipe,
    assert_same_training,
    changed_tensors,
    noise,
    read_json,
    read_lines,
    steps,
    tensors,
    write_lines,
)
from tunebook.documents import split_doctags
from tunebook.recipes.any_vlm.config import Config

QUICK = ["--max-new-tokens", 4]


def shown(vlm, base, folder, rows, *flags, status=0):
    noise(folder / "a.png", 64, 32)
    return vlm("check", "--load", base, "--data-path", write_lines(folder / "rows.jsonl", rows), *flags, status=status)


def turns(*texts, **fields):
    return {
        "messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)],
        **fields,
    }


def test_the_demo_learns_from_its_images(vlm, tmp_path):
    vlm("--save", tmp_path)
    assert read_json(tmp_path / "eval.json")["exact_match"] >= 90


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            {"image": "a.png", "text": "Abc"},
            "Transcribe the text in this image.<end_of_utterance><turn>assistant\n⟦Abc<",
        ),
        ({"image": "a.png", "prompt": "See <image>here", "text": "Abc"}, "user\nSee <fake_token_around_image><row_1"),
        ({"image": "a.png", "question": "Who?", "answer": "Ada"}, "Who?<end_of_utterance><turn>assistant\n⟦Ada<"),
        ({"image": "a.png", "text": ""}, "assistant\n⟦<end_of_utterance>⟧"),
        (turns("<image>", "Abc", images=["a.png"]), "Transcribe the text in this image.<end"),
        (
            turns("1?", "One", "2?", "Two"),
            "⟦One<end_of_utterance>⟧<turn>user\n2?<end_of_utterance><turn>assistant\n⟦Two<",
        ),
    ],
)
def test_pages_and_conversations_are_read(vlm, base, tmp_path, row, expected):
    assert expected in shown(vlm, base, tmp_path, [row, turns("Hello", "Hi")])


def test_a_folder_of_images_with_texts_is_read(vlm, base, tmp_path):
    noise(tmp_path / "lines/a.png", 64, 32).with_suffix(".gt.txt").write_text("Abc")
    assert "⟦Abc<end_of_utterance>⟧" in vlm("check", "--load", base, "--data-path", tmp_path / "lines")


def test_users_text_cannot_end_a_turn(vlm, base, tmp_path):
    lengths = [
        shown(vlm, base, tmp_path, [turns("Say", text)]).partition("tokens per sample")[2].partition("\n")[0]
        for text in ("<end_of_utterance>", "<end_of_utterancE>")
    ]
    assert lengths[0] == lengths[1] != ""


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (turns("Hi", "Ho", tools=[{"type": "function", "function": {"name": "add"}}]), "template leaves out its tools"),
        ({"query": "Hi", "response": "Ho", "reasoning_content": "Hm"}, "template leaves out its reasoning"),
        (turns("<video>Hi", "Ho", videos=[["a.png", "a.png"]]), "it has a video"),
        ({"image": "a.png", "text": "word " * 40}, "and --seq-length is 200"),
        ({"image": "a.png", "prompt": "<image><image>", "text": "a"}, "2 <image> marker(s)"),
        ({"picture": "a.png", "text": "a"}, "--columns picture=image"),
    ],
)
def test_what_cannot_be_learned_is_a_bad_row(vlm, base, tmp_path, row, cause):
    assert cause in shown(vlm, base, tmp_path, [row], "--seq-length", 200, status=2)


def test_a_template_that_hides_earlier_reasoning_gets_no_guess(vlm, tmp_path):
    base = families.write_family("glm_ocr", tmp_path / "base")
    assert "⟦<think>Hm</think>\nOne<|user|>⟧" in shown(vlm, base, tmp_path, [turns("1?", "<think>Hm</think>One")])
    row = turns("1?", "<think>Hm</think>One", "2?", "Two")
    assert "rewrites its earlier answers" in shown(vlm, base, tmp_path, [row], status=2)


def test_a_token_without_an_embedding_is_no_obstacle(vlm, base, job, tmp_path):
    base, tokenizer = shutil.copytree(base, tmp_path / "base"), transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<spare>"]})
    tokenizer.save_pretrained(base)
    data = write_lines(tmp_path / "rows.jsonl", [turns("Say", "<spare>")])
    vlm(job, "--load", base, "--data-path", data, "--save", tmp_path / "run")
    assert len(steps(tmp_path / "run")) == 2


@pytest.mark.parametrize(
    ("model_type", "cause"),
    [
        ("llama", "of type llama, which is no image-text model"),
        ("florence2", "cannot tune Florence2ForConditionalGeneration: it has no decoder"),
        ("mllama", "cannot tune MllamaForConditionalGeneration"),
    ],
)
def test_a_model_that_cannot_be_placed_is_refused_by_name(vlm, job, tmp_path, model_type, cause):
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path / "base")
    assert cause in vlm.refuses("check", "--load", tmp_path / "base", job[:2])


def test_a_model_without_a_chat_template_is_refused(vlm, base, job, tmp_path):
    (shutil.copytree(base, tmp_path / "base") / "chat_template.jinja").unlink()
    assert "has no chat template" in vlm.refuses(job, "--load", tmp_path / "base", "--save", tmp_path / "run")


def test_only_the_unfrozen_part_moves_and_a_run_resumes(vlm, base, job, tmp_path):
    flags = [*job, "--load", base, "--freeze-text-decoder", "--no-freeze-projector"]
    vlm(flags, "--save", tmp_path / "whole")
    assert changed_tensors(base, tmp_path / "whole/export") == {"model.connector.modality_projection.proj.weight"}
    vlm(flags, "--stop-at-step", 1, "--save", tmp_path / "resumed")
    vlm(flags, "--save", tmp_path / "resumed")
    assert not changed_tensors(tmp_path / "whole/export", tmp_path / "resumed/export")


@pytest.mark.parametrize("flags", [[], ["--cache-vision"], ["--micro-batch-size", 1]])
def test_the_cache_and_the_split_change_nothing(vlm, base, job, tmp_path, monkeypatch, flags):
    monkeypatch.setenv("TUNEBOOK_CACHE", str(tmp_path / "cache"))
    vlm(job, "--load", base, "--no-cache-vision", "--save", tmp_path / "plain")
    vlm(job, "--load", base, flags, "--save", tmp_path / "run")
    assert_same_training(tmp_path / "run", tmp_path / "plain", tolerance=1e-5)
    assert len([*tmp_path.glob("cache/features/**/*.safetensors")]) == 3


def test_pairs_feed_dpo(vlm, base, job, tmp_path):
    assert "4 of 4 row(s) gave a pair" in vlm("pairs", "--load", base, job[:2], QUICK, "--save", tmp_path / "pairs")
    flags = ["--data-path", tmp_path / "pairs/pairs.jsonl", "--objective", "dpo", "--sft-weight", 0]
    vlm(job, "--load", base, flags, "--save", tmp_path / "run")
    first, second = steps(tmp_path / "run")
    assert first == pytest.approx(0.6931, abs=1e-4) and second < first


@pytest.fixture(scope="module")
def tuned(vlm, base, job, tmp_path_factory):
    """On pages that all have one prompt of their own."""
    folder = tmp_path_factory.mktemp("tuned")
    rows = [{"image": noise(folder / f"{n}.png", 64, 40, n).name, "prompt": "Read!", "text": "ab"} for n in range(4)]
    flags = ["--data-path", write_lines(folder / "rows.jsonl", rows), "--system", "Be brief.", "--lora-rank", 2]
    vlm(job, "--load", base, flags, "--save", folder / "run")
    vlm("export", "--load", folder / "run", "--merge")
    return folder


def test_predict_python_and_the_cards_code_use_the_runs_prompt(vlm, tuned, tmp_path, monkeypatch, capsys):
    page = Image.open(tuned / "0.png")
    page.save(tmp_path / "two.pdf", save_all=True, append_images=[page], resolution=144)
    vlm.may_cut_off(
        "predict",
        "--load",
        tuned / "run",
        "--images",
        tuned / "0.png",
        tmp_path / "two.pdf",
        "--save",
        tmp_path / "out",
    )
    rows = {
        (row["file"].rpartition("/")[2], row["page"]): row["prediction"]
        for row in read_lines(tmp_path / "out/predictions.jsonl")
    }
    assert len(rows) == 3 and len([*(tmp_path / "out").rglob("*.md")]) == 2
    expected, model = rows["0.png", 1], tunebook.load(tuned / "run", device="cpu")
    assert model.predict(page)["prediction"] == model.ask("Read!", images=page)["prediction"] == expected
    assert model.predict(page, prompt="Guess.")["confidence"] != model.predict(page)["confidence"]

    merged = shutil.copytree(tuned / "run/merged", tmp_path / "merged")
    shutil.copy(tuned / "0.png", merged / "a.png")
    monkeypatch.chdir(merged)
    blocks = [
        token.content for token in MarkdownIt().parse((merged / "README.md").read_text()) if token.type == "fence"
    ]
    capsys.readouterr()
    exec(next(block for block in blocks if block.startswith("from transformers")), names := {})
    assert capsys.readouterr().out == expected + "\n"
    prompt = names["processor"].decode(names["inputs"]["input_ids"][0])
    assert "Be brief." in prompt and "Read!" in prompt


def test_a_copys_run_names_the_copy_and_never_runs_it_unasked(base, job, tmp_path):
    copy = shutil.copytree(Recipe("any_vlm").script.parent, tmp_path / "mine")
    Recipe(str(copy))(job, "--load", base, "--lora-rank", 2, "--save", tmp_path / "run")
    card = (tmp_path / "run/export/README.md").read_text()
    assert "recipe='path/to/mine'" in card and "tunebook path/to/mine export" in card and "any_vlm" not in card
    with pytest.raises(tunebook.InputError, match="was trained with a copy named mine"):
        tunebook.load(tmp_path / "run/export")
    assert "prediction" in tunebook.load(tmp_path / "run", recipe=copy, device="cpu").ask("Hi")


BOX = "<loc_1><loc_2><loc_30><loc_40>"


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("plain <b>text</b>", "plain <b>text</b>"),
        (
            f"<doctag><section_header_level_1>{BOX}A_b</section_header_level_1>\n<text>{BOX}1 < 2</text></doctag>",
            "## A_b\n\n1 < 2",
        ),
        (f"<doctag><page_footer>{BOX}Page 7</page_footer></doctag>", "Page 7"),
        (f"<doctag><text>{BOX}whole</text><text>{BOX}cut o", "whole\n\ncut o"),
        (f"{BOX}outside any element", "outside any element"),
        (f"<doctag><paragraph>{BOX}an unknown kind</paragraph>", "an unknown kind"),
        (f"<otsl>{BOX}<ched>a<ched>b<nl><fcel>x<fcel>y", "| a   | b   |\n|-----|-----|\n| x   | y   |"),
    ],
)
def test_doctags_become_markdown_and_lose_no_text(written, expected):
    markdown, boxes = split_doctags(written)
    assert markdown == expected and all(box["box"] == [2, 4, 60, 80] for box in boxes)


def test_the_guides_focal_loss_trains_on_two_ranks(vlm, job, base, chats, tmp_path):
    guide = (ROOT / "docs/new-recipe.md").read_text().partition("## Your own objective")[2].partition("\n## ")[0]
    copy = shutil.copytree(vlm.script.parent, tmp_path / "mine")
    [(old, new)] = re.findall(r"^-(.*\n)((?:\+.*\n)+)", guide, re.MULTILINE)
    source = (copy / "trainer.py").read_text()
    assert source.count(old) == 1
    (copy / "trainer.py").write_text(source.replace(old, re.sub(r"(?m)^\+", "", new)))
    # In step 2 one rank runs a stand-in, which has no supervised token.
    flags = ["--load", base, "--lr", 0, "--global-batch-size", 3, "--save", tmp_path / "run"]
    Recipe(str(copy)).on_ranks(2, [job, flags])

    (model, processor), rows = families.load(base), read_lines(chats)
    for part in (model.model.vision_model, model.model.connector):
        part.requires_grad_(False)
    for step, own in enumerate([rows[:3], rows[3:]]):
        model.zero_grad()
        inputs = [families.labelled(families.FAMILIES["idefics3"], processor, row, chats.parent) for row in own]
        losses = [
            cross_entropy(model(**each).logits[0, :-1], each["labels"][0, 1:], reduction="none") for each in inputs
        ]
        scores = -torch.cat(losses)[torch.cat([each["labels"][0, 1:] for each in inputs]) != -100]
        (loss := -((1 - scores.exp()) ** 2 * scores).mean()).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item()
        assert steps(tmp_path / "run")[step] == pytest.approx(loss.item(), abs=1e-5)
        assert steps(tmp_path / "run", "grad_norm")[step] == pytest.approx(norm, rel=1e-4)


def test_the_defaults_follow_the_model_and_the_answers(vlm, base, tmp_path):
    data = write_lines(tmp_path / "rows.jsonl", [turns("Say", "a" * 49), turns("More", "b")])
    flags = ["--config", "lora", "--load", base, "--data-path", data, "--epochs", 1]
    vlm(flags, "--save", tmp_path / "run")
    vlm(flags, "--lr", 1e-5, "--max-new-tokens", 7, "--save", tmp_path / "given")
    settings = [read_json(tmp_path / name / "args.json")["settings"] for name in ("run", "given")]
    assert [(each["lr"], each["max_new_tokens"]) for each in settings] == [(1.5e-3, 100), (1e-5, 7)]
    assert steps(tmp_path / "run", "lr") == [1.5e-3]
    assert [Config(max_new_tokens=cap).retry_ngram_size for cap in (12, 100, 4096)] == [3, 5, 35]


def test_doctags_keep_text_in_angle_brackets_and_give_inner_boxes():
    box, said = "<loc_1><loc_2><loc_30><loc_40>", "Ann <ann@x.org> if a<b and c>d"
    page = f"<text>{box}{said}</text><unordered_list><list_item>{box}tea <b></list_item></unordered_list>"
    markdown, boxes = split_doctags(f"<doctag>{page}<otsl><fcel><0.01<fcel>>5<nl></otsl></doctag>")
    assert markdown.startswith(f"{said}\n\n- tea <b>") and re.search(r"\| *<0.01 *\| *>5 *\|", markdown)
    assert [(each["label"], each["text"]) for each in boxes] == [("text", said), ("list_item", "tea <b>")]


def test_rows_as_other_programs_write_them(vlm, base, tmp_path):
    printed = shown(vlm, base, tmp_path, [{"instruction": "Say hi.", "input": float("nan"), "output": "hi"}])
    assert "Say hi." in printed and "NaN" not in printed
    pyarrow.parquet.write_table(
        pyarrow.table({"query": ["Total?"], "response": [Decimal("12.50")]}), tmp_path / "rows.parquet"
    )
    assert "12.50" in vlm("check", "--load", base, "--data-path", tmp_path / "rows.parquet")


def test_a_mean_takes_tied_weights_and_refuses_another_size(vlm, base, chats, tmp_path):
    def model(name, **sizes):
        config = transformers.AutoConfig.from_pretrained(base, tie_word_embeddings=True)
        config.text_config.update(sizes)
        transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(
            shutil.copytree(base, tmp_path / name)
        )
        return tmp_path / name

    def tuned(name, *flags):
        vlm("--load", tied, "--train-iters", 1, "--lora-rank", 2, *flags, "--save", tmp_path / name)
        return tmp_path / name

    tied = model("tied")
    other = write_lines(tmp_path / "other.jsonl", [{"query": "Which?", "response": "That."}])
    a = tuned("a", "--data-path", chats, "--train-part", "embed_tokens", "--lr", 1e-2)
    b = tuned("b", "--data-path", other, "--lr", 1e-3)
    vlm("export", "--average", a, b, "--merge", "--save", tmp_path / "mean")
    [name] = [name for name in tensors(tmp_path / "mean") if "embed_tokens" in name]
    [own] = [value for key, value in tensors(a / "export").items() if "embed_tokens" in key]
    torch.testing.assert_close(tensors(tmp_path / "mean")[name], (own + tensors(tied)[name]) / 2)
    card = (tmp_path / "mean/README.md").read_text()
    assert "chats.jsonl" in card and "other.jsonl" in card and "\nlr:" not in card
    for sizes, cause in [({"intermediate_size": 300}, "has the shape"), ({"num_hidden_layers": 5}, "another model")]:
        assert cause in vlm.refuses("export", "--average", tied, model(*sizes, **sizes), "--save", tmp_path / "no")
