"""What a run learns when it is given nothing but its data."""

import re
import shutil

import numpy as np
import pytest
from PIL import Image

from tests.glm4v_moe.test_videos import write_video
from tests.helpers import edit_json, noise, read_json, read_lines, steps, write_lines
from tunebook import InputError
from tunebook.data import image_size, load_image
from tunebook.recipes.glm4v_moe.config import Config
from tunebook.recipes.glm4v_moe.data import open_splits
from tunebook.sources import find_source
from tunebook.vlm import Generated

A4 = (1191, 1684)
BRIEF = ["--train-iters", 1, "--no-eval-first"]


def turns(*texts, **fields):
    roles = ["user", "assistant"] * len(texts)
    return {"messages": [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)], **fields}


@pytest.fixture(scope="module")
def roomy(base, tmp_path_factory):
    """The tiny model with GLM-4.5V's own limits on pixels."""
    folder = shutil.copytree(base, tmp_path_factory.mktemp("roomy") / "model")

    def widen(settings):
        settings["image_processor"]["size"] = {"shortest_edge": 12544, "longest_edge": 9633792}
        settings["video_processor"]["size"] = {"shortest_edge": 12544, "longest_edge": 47040000}

    edit_json(folder / "processor_config.json", widen)
    return folder


@pytest.fixture
def opened(base, tmp_path):
    def open_rows(*rows, model=base, **settings):
        path = write_lines(tmp_path / "rows.jsonl", rows)
        config = Config(data_path=path, left_to_data=(*Config.from_data(),), **settings)
        return open_splits(config, find_source(str(model)))

    return open_rows


def shown(dataset):
    return [dataset.show(dataset.load(index, 0)).removeprefix("[gMASK]<sop>") for index in range(len(dataset))]


def targets(dataset):
    return [re.findall("⟦(.*?)⟧", text, re.DOTALL) for text in shown(dataset)]


def test_a_long_answer_stops_the_run_before_step_1_and_names_the_length_that_fits(glm, base, tmp_path):
    rows = [turns(f"Q{n}", "A") for n in range(20)] + [turns("Long", "x" * length) for length in (100, 300)]
    flags = ["--load", base, "--data-path", write_lines(tmp_path / "a.jsonl", rows), "--no-shuffle", *BRIEF]
    printed = glm.refuses(flags, "--seq-length", 100, "--save", tmp_path / "stops")
    assert "line 21" in printed and "line 22" in printed and not (tmp_path / "stops/metrics.jsonl").exists()
    fits = int(re.search(r"--seq-length (\d+) fits every row", printed)[1])
    assert "line 22" in glm.refuses("check", flags[:4], "--seq-length", fits - 1)
    assert f"most {fits}" in glm("check", flags[:4], "--seq-length", fits)
    assert "2 time(s), a sample was cut" in glm("check", flags[:4], "--seq-length", 100, "--cut-long-samples")


def test_a_huge_row_is_refused_without_tokenising_it(opened, monkeypatch):
    monkeypatch.setattr("tunebook.vlm.TextEncoder.shield", None)
    with pytest.raises(
        InputError, match=r"its text has 10,000,\d+ bytes, and the limit at --seq-length 4096 is 262,144"
    ):
        opened(turns("Q", "x" * 10**7), cut_long_samples=True)


def test_each_row_trains_in_the_mode_that_it_shows(opened):
    rows = [turns("a", "A"), turns("b", "<think>hm</think>B"), turns("c", "C", enable_thinking=True)]
    assert shown(opened(*rows)[0]) == [
        "<|user|>\na/nothink<|assistant|>\n<think></think>\n⟦A<|user|>⟧",
        "<|user|>\nb<|assistant|>\n⟦<think>hm</think>\nB<|user|>⟧",
        "<|user|>\nc<|assistant|>\n⟦<think></think>\nC<|user|>⟧",
    ]
    assert targets(opened(*rows[:2], thinking=False)[0]) == [["A<|user|>"], ["B<|user|>"]]


def test_predict_takes_the_trained_mode_and_a_later_run_its_own(glm, base, tmp_path):
    plain, reasoned = (
        write_lines(tmp_path / f"{n}.jsonl", [turns("Q", a)]) for n, a in enumerate(["A", "<think>t</think>A"])
    )
    glm("--load", base, "--data-path", plain, "--save", tmp_path / "plain")
    assert "Q/nothink<|assistant|>" in glm("check", "--load", tmp_path / "plain", "--question", "Q")
    glm("--load", tmp_path / "plain", "--data-path", reasoned, "--save", tmp_path / "reasoned")
    assert "Q<|assistant|>" in glm("check", "--load", tmp_path / "reasoned/export", "--question", "Q")


def test_every_turn_is_learned_once_with_its_reasoning(opened, tmp_path):
    images = [noise(tmp_path / f"{n}.png", 56, 28 * n).name for n in (1, 2)]
    texts = "<image>a", "<think>1</think>A", "b", "B", "<image>c", "<think>3</think>C", "d", "D"
    dataset = opened(turns(*texts, images=images), turns("e", "E"))[0]
    assert targets(dataset) == [
        ["<think>1</think>\nA<|user|>"],
        ["<think>3</think>\nC<|user|>"],
        ["B<|user|>", "D<|user|>"],
        ["E<|user|>"],
    ]
    assert [len(dataset.load(n, 0).media["image_grid_thw"]) for n in range(3)] == [1, 2, 2]
    # As the template shows it when that turn is the last.
    second = dataset.load(1, 0).input_ids
    assert second.equal(opened(turns(*texts[:6], images=images), earlier_reasoning=False)[0].load(0, 0).input_ids)


def test_images_shrink_only_as_far_as_the_length_demands(opened, roomy, tmp_path):
    Image.new("RGB", A4, "white").save(tmp_path / "page.png")
    icon = noise(tmp_path / "icon.png", 112, 112).name
    rows = [
        turns("<image>?", "A", images=["page.png"]),
        turns("<image><image>!", "x" * 2000, images=["page.png", icon]),
    ]
    dataset, _, config = opened(*rows, model=roomy)
    whole, fitted = dataset.load(0, 0), dataset.load(1, 0)
    assert whole.media["image_grid_thw"].tolist() == [[1, 120, 86]] and whole.image_scale == 1
    assert 4096 - 100 < fitted.tokens <= 4096 and fitted.media["image_grid_thw"][1].tolist() == [1, 8, 8]
    assert fitted.image_scale == pytest.approx(14 * int(fitted.media["image_grid_thw"][0, 1]) / A4[1], abs=0.02)
    assert 4000 * 784 < config.max_pixels < 4096 * 784
    with pytest.raises(InputError, match="fits every row"):
        opened(rows[1], model=roomy, seq_length=2050)


def test_a_clip_fits_and_the_export_keeps_the_limits_of_training(glm, opened, roomy, tmp_path):
    (tmp_path / "frames").mkdir()
    for number in range(30):
        Image.new("RGB", (640, 360), (number,) * 3).save(tmp_path / f"frames/{number}.png")
    write_video(tmp_path / "a.mp4", [number / 4 for number in range(40)])
    rows = [turns("<video>?", "A", videos=[name]) for name in ("frames", "a.mp4")]
    dataset = opened(*rows, model=roomy, seq_length=600)[0]
    for index in range(2):
        sizes, sample = dataset.fitted(index)[1], dataset.load(index, 0)
        assert sizes[0].tokens == len(sample.media["pixel_values"]) // 4 and sample.tokens <= 600

    flags = ["--data-path", tmp_path / "rows.jsonl", "--seq-length", 600, "--save", tmp_path / "run"]
    assert re.search(r"1 of 2 sample\(s\) had an image shrunk, to a median of 3\d%", glm("--load", roomy, flags))
    asked = glm("check", "--load", tmp_path / "run", "--unlabelled", "--data-path", tmp_path / "rows.jsonl")
    assert 450 < int(re.search(r"most (\d+)", asked)[1]) <= 600
    served = read_json(tmp_path / "run/export/processor_config.json")["video_processor"]["size"]["longest_edge"]
    assert served <= 600 * 784 * 2


def test_the_cap_rises_to_fit_the_references_unless_a_flag_gave_it(glm, base, tmp_path):
    data = write_lines(tmp_path / "a.jsonl", [turns("Q", "x" * 559)])
    for name, flags, cap in (("open", [], 700), ("given", ["--max-new-tokens", 9], 9)):
        glm("--load", base, "--data-path", data, flags, "--save", tmp_path / name)
        assert read_json(tmp_path / name / "export/generation_config.json")["max_new_tokens"] == cap
    longer = write_lines(tmp_path / "b.jsonl", [turns("R", "x" * 799)])
    assert "--max-new-tokens is 1000" in glm("check", "--load", tmp_path / "open/export", "--eval-data-path", longer)
    assert "--max-new-tokens 9 lets" in glm("check", "--load", tmp_path / "given", "--eval-data-path", longer)


def test_the_rate_and_the_supervised_term_follow_the_method(glm, base, tmp_path):
    data = write_lines(tmp_path / "a.jsonl", [turns("Q", "A")])
    pairs = write_lines(tmp_path / "b.jsonl", [turns("Q", "A", rejected_response="B")])
    jobs = {
        "full": ([base, "--config", "full", "--global-batch-size", 1], 1e-5, 0),
        "lora": ([base, "--config", "full", "--global-batch-size", 1, "--lora-rank", 2], 1e-4, 0),
        "again": ([tmp_path / "lora", "--objective", "dpo", "--data-path", pairs], 1e-4, 1),
    }
    for name, (flags, rate, weight) in jobs.items():
        glm("--data-path", data, "--load", flags, "--warmup-ratio", 0, "--save", tmp_path / name)
        assert steps(tmp_path / name, "lr") == [rate]
        assert read_json(tmp_path / name / "args.json")["settings"]["sft_weight"] == weight


def boxed(*boxes, image="a.png", **fields):
    return turns("<image>?", "<bbox>" * len(boxes), images=[image], objects={"bbox": [*boxes], **fields})


def test_boxes_from_0_to_1_are_shares_of_the_image(opened, tmp_path):
    noise(tmp_path / "a.png", 200, 100)
    assert "[[100,250,500,1000],[0,0,1000,1000]]" in shown(opened(boxed([0.1, 0.25, 0.5, 1], [0, 0, 1, 1]))[0])[0]
    assert "[[0,0,5,10],[100,100,500,1000]]" in shown(opened(boxed([0, 0, 1, 1], [20, 10, 100, 100]))[0])[0]
    for row in (boxed([0.1, 0.2, 0.5, 1], bbox_type="real"), boxed([0.1, 0.2, 0.5, 1], [20, 10, 100, 100])):
        with pytest.raises(InputError, match="set its bbox_type to norm1"):
            opened(row)
    with pytest.raises(InputError, match="lies outside 200 x 100"):  # before step 1
        opened(boxed([100, 100, 900, 900]))


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif"])
def test_a_turned_image_is_turned_once(opened, tmp_path, name):
    (exif := Image.Exif())[274] = 6
    Image.new("RGB", (200, 100)).save(tmp_path / name, exif=exif)
    assert "[[100,100,500,400]]" in shown(opened(boxed([10, 20, 50, 80], image=name))[0])[0]


def test_a_turned_fax_is_stretched_along_its_own_rows(tmp_path):
    stored = Image.new("1", (200, 50), 1)
    stored.paste(0, (0, 0, 100, 25))
    stored.save(path := tmp_path / "fax.tif", compression="group4", dpi=(200, 100), tiffinfo={274: 6})
    seen = load_image(path, square_pixels=True)
    assert seen.size == image_size(path, square_pixels=True) == (100, 200)
    assert np.array_equal(seen, stored.resize((200, 100)).rotate(-90, expand=True).convert("RGB"))


def with_results(*results, ids=("c1", "c2")):
    calls = [{"id": own, "function": {"name": name, "arguments": {}}} for own, name in zip(ids, "fg", strict=True)]
    asked = [{"role": "user", "content": "?"}, {"role": "assistant", "tool_calls": calls}]
    return {
        "messages": [*asked, *({"role": "tool", **each} for each in results), {"role": "assistant", "content": "A"}]
    }


def test_results_follow_the_order_of_their_calls(opened, tmp_path):
    by_id = with_results({"tool_call_id": "c2", "content": "7"}, {"tool_call_id": "c1", "content": "300"})
    by_name = with_results({"name": "g", "content": "7"}, {"name": "f", "content": "300"}, ids=(None, None))
    for text in shown(opened(by_id, by_name)[0]):
        assert re.findall(r"<tool_response>\n(.*)", text) == ["300", "7"]

    images = [noise(tmp_path / f"{n}.png", 56, 28 * n).name for n in (2, 1)]
    pictured = with_results({"tool_call_id": "c2", "content": "<image>"}, {"tool_call_id": "c1", "content": "<image>"})
    assert re.findall(r"x(\d)", shown(opened(pictured | {"images": images})[0])[0]) == ["2", "4"]
    for result, cause in (("c2", "its call of f has no result"), ("c3", "the id c3")):
        with pytest.raises(InputError, match=cause):
            opened(with_results({"tool_call_id": result, "content": "7"}))


def test_a_tag_that_is_spoken_of_stays_text_and_a_marker_without_its_file_does_not(opened):
    for question in ("What does the HTML tag <video> do?", "Is <video> old?", "Explain SVG's <image> element."):
        assert question in shown(opened(turns(question, "A"))[0])[0]
    lost = turns("<video>Why?", "A"), turns("Is <video> old?", "A", clip="a.mp4"), turns("Is <image> a cat?", "A")
    for row in lost:
        with pytest.raises(InputError, match="marker"):
            opened(row)


def test_predict_fails_on_an_answer_that_its_own_cap_has_cut(glm, base, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "tunebook.recipes.glm4v_moe.evaluate.generate", lambda _, samples, *a, **k: [Generated([70], False)]
    )
    flags = ["predict", "--load", base, "--question", "Q", "--save", tmp_path]
    assert (
        "cut off at --max-new-tokens 512" in glm.refuses(flags) and len(read_lines(tmp_path / "predictions.jsonl")) == 1
    )
    glm(flags, "--max-new-tokens", 1)
