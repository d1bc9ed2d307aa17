import json
import re

import av
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoProcessor

from tests.glm4v_moe import stock
from tests.glm4v_moe.opened import conversations
from tests.helpers import noise, read_json, read_lines, steps, write_lines
from tunebook.data import open_inputs
from tunebook.data.rows import Rows
from tunebook.recipes.glm4v_moe.config import Config
from tunebook.recipes.glm4v_moe.data import Conversations
from tunebook.recipes.glm4v_moe.inputs.chat import CONTROL_TOKENS
from tunebook.recipes.glm4v_moe.inputs.reader import make_reader

SUPERVISED = {
    "one image": ["<think></think>\nA cat.<|user|>"],
    "system, two images": ["<think></think>\nSame.<|user|>"],
    "plain string": ["<think></think>\nHi<|user|>"],
    "video": ["<think></think>\nIt rains.<|user|>"],
    "thinking in two turns": ["Two.<|user|>", "<think>one more</think>\nThree.<|user|>"],
    "reasoning_content": ["<think>add them</think>\n4<|user|>"],
    "thinking off": ["A cat.<|user|>"],
    "prompt": [],
    "prompt, thinking off": [],
    "tool call": [
        "<think></think>\n<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n"
        "<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call><|observation|>",
        "<think></think>\nRain.<|user|>",
    ],
}


@pytest.fixture(scope="module")
def processor(base):
    return AutoProcessor.from_pretrained(base)


def one_row(processor, row, folder, **settings):
    rows = Rows.from_values(folder / "rows", [(1, row)], "")
    config = Config(**settings)
    records = open_inputs(config, make_reader(config, labelled=False), rows)
    dataset = Conversations(records, processor, config, training=True)
    return dataset, dataset.load(0, 0)


def supervised_texts(dataset, sample):
    return re.findall("⟦(.*?)⟧", dataset.show(sample), re.DOTALL)


def chat(question, answer="Yes", **fields):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}], **fields}


@pytest.mark.parametrize("name", SUPERVISED)
def test_published_renderings_and_their_supervised_spans(name, processor, real_data):
    cases = {case["case"]: case for case in read_json(real_data / "model_meta/GLM-4.5V/chat_renderings.json")}
    assert cases.keys() == SUPERVISED.keys()
    case = cases[name]
    options = {key: case[key] for key in ("add_generation_prompt", "enable_thinking") if key in case}
    assert processor.apply_chat_template(case["messages"], **options) == case["rendered"]

    row = {
        "messages": case["messages"],
        "images": ["1.jpg"] * case["rendered"].count("<|image|>"),
        "videos": ["3.mp4"] * case["rendered"].count("<|video|>"),
    }
    folder = real_data / "chat/llama_factory/mllm_demo_data"
    dataset, sample = one_row(
        processor, row, folder, thinking=case.get("enable_thinking", True), earlier_reasoning=False
    )
    assert dataset.chat.render(dataset.records[0]) == case["rendered"] + "<|user|>" * bool(SUPERVISED[name])
    assert supervised_texts(dataset, sample) == SUPERVISED[name]
    assert bool(sample.notes) == (name == "thinking in two turns")


def test_tokens_pixels_and_positions_are_the_stock_ones(base, chats):
    model, processor = stock.load(base)
    dataset = conversations(chats, processor, Config())
    for index, row in enumerate(read_lines(chats)):
        sample, expected = dataset.load(index, 0), stock.inputs(processor, row, chats.parent)
        assert torch.equal(sample.input_ids, expected["input_ids"][0])
        assert torch.equal(sample.supervised, stock.labels(processor, expected["input_ids"])[0] != -100)
        assert torch.equal(sample.positions, model.model.get_rope_index(**expected)[0][:, 0])
        assert sample.media.keys() == expected.keys() & {"pixel_values", "image_grid_thw"}
        assert all(torch.equal(value, expected[name]) for name, value in sample.media.items())


def test_a_video_gives_the_stock_loss(glm, base, real_data, tmp_path):
    path = real_data / "chat/llama_factory/mllm_demo_data/3.mp4"
    data = write_lines(tmp_path / "video.jsonl", [chat("<video>What?", videos=[str(path)])])
    glm("--load", base, "--data-path", data, "--video-max-frames", 6, "--thinking", "--save", tmp_path / "run")

    model, processor = stock.load(base)
    with av.open(path) as container:
        fps = float(container.streams.video[0].average_rate)
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    indices = [round(number * (len(frames) - 1) / 5) for number in range(6)]
    chosen = np.stack([frames[index] for index in indices])
    text = "[gMASK]<sop><|user|>\n<|begin_of_video|><|video|><|end_of_video|>What?"
    text += "<|assistant|>\n<think></think>\nYes<|user|>"
    metadata = {"total_num_frames": len(frames), "fps": fps, "frames_indices": indices}
    batch = processor(
        text=[text], videos=[chosen], video_metadata=[metadata], do_sample_frames=False, return_tensors="pt"
    )
    expected = model(**batch, labels=stock.labels(processor, batch["input_ids"])).loss.item()
    assert steps(tmp_path / "run") == pytest.approx([expected], abs=1e-5)


@pytest.mark.parametrize(
    ("limits", "tokens"), [({"max_pixels": 56 * 56}, 4), ({"min_pixels": 280 * 280}, 100), ({}, 16)]
)
def test_pixel_limits_are_areas(processor, tmp_path, limits, tokens):
    row = chat("<image>?", images=[noise(tmp_path / "a.png", 140, 140).name])
    _, sample = one_row(processor, row, tmp_path, **limits)
    assert (sample.input_ids == processor.image_token_id).sum() == tokens


def test_no_cut_splits_an_image(processor, tmp_path):
    name = noise(tmp_path / "a.png", 112, 112).name
    row = {"messages": chat("<image>First?")["messages"] + chat("<image>Second?")["messages"], "images": [name] * 2}
    _, whole = one_row(processor, row, tmp_path)
    image_counts = set()
    for limit in range(int(whole.supervised.nonzero()[0]) + 1, whole.tokens):
        _, sample = one_row(processor, row, tmp_path, seq_length=limit, cut_long_samples=True)
        images = len(sample.media["image_grid_thw"])
        assert (
            (sample.input_ids == processor.image_token_id).sum() == 16 * images == len(sample.media["pixel_values"]) / 4
        )
        assert (
            sample.tokens <= limit and sample.notes and torch.equal(sample.input_ids, whole.input_ids[: sample.tokens])
        )
        image_counts.add(images)
    assert image_counts == {1, 2}


tricky_text = st.lists(
    st.sampled_from([*CONTROL_TOKENS, "a", " b", "é", "日本", "<", "|>"]), min_size=1, max_size=6
).map("".join)


@given(turns=st.lists(st.tuples(tricky_text, tricky_text), min_size=1, max_size=3))
def test_control_tokens_in_text_stay_text(processor, tmp_path_factory, turns):
    row = {"messages": [message for pair in turns for message in chat(*pair)["messages"]]}
    dataset, sample = one_row(processor, row, tmp_path_factory.getbasetemp(), thinking=False)
    assert supervised_texts(dataset, sample) == [
        re.sub(r"(<\|image\|>)+", lambda run: f"<|image|>x{len(run[0]) // 9}", answer.strip()) + "<|user|>"
        for _, answer in turns
    ]
    # [gMASK], <sop>, two roles a turn, and the last stop.
    assert (sample.input_ids < len(CONTROL_TOKENS)).sum() == 2 * len(turns) + 3


def test_markup_stays_markup(processor, tmp_path):
    _, sample = one_row(processor, chat("?", "<|begin_of_box|>4<|end_of_box|>"), tmp_path, thinking=False)
    assert sample.count == 4


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (chat("<image>?", images=["absent.png"]), "absent.png does not exist"),
        (chat("<image>?", images=["broken.png"]), "broken.png is broken"),
        (chat("<image><image>?", images=["good.png"]), "2 <image> marker(s) in its user turns but 1 image(s)"),
        (chat("<image>?", images=["good.png"] * 2), "1 <image> marker(s)"),
        ({"messages": [{"role": "user", "content": "?"}]}, "no answer"),
        (chat("?", " "), "no answer"),
        (chat("?", "Well <think>a</think> b"), "one <think> block"),
        (chat("x" * 300), "and --seq-length is 200"),
        (chat("<video>?", videos=["broken.png"]), "video"),
    ],
)
def test_bad_rows_stop_or_are_listed(glm, base, tmp_path, row, cause):
    noise(tmp_path / "good.png", 30, 30)
    (tmp_path / "broken.png").write_bytes((tmp_path / "good.png").read_bytes()[:200])
    data = write_lines(tmp_path / "rows.jsonl", [chat("Fine?"), row])
    flags = ["--load", base, "--data-path", data, "--seq-length", 200]
    printed = glm.refuses(flags, "--save", tmp_path / "stops")
    assert f"{data}, line 2: " in printed and cause in printed
    assert cause in glm.refuses("check", flags)
    printed = glm(flags, "--save", tmp_path / "skips", "--on-bad-row", "skip")
    assert f"skipped {data}, line 2: " in printed and len(steps(tmp_path / "skips")) == 1


@pytest.mark.parametrize(
    ("path", "folder"),
    [
        ("vqa_rad/train.jsonl", "vqa_rad"),
        ("llama_factory/mllm_demo.json", "llama_factory"),
        ("llama_factory/mllm_video_demo.json", "llama_factory"),
        ("llava_style/demo/single_images.json", "llava_style"),
        ("openai_style/resource/mllm_sft_multi_image_example_data.jsonl", "openai_style"),
    ],
)
def test_tiny_trains_on_real_conversations(glm, real_data, tmp_path, path, folder):
    flags = ["--data-path", real_data / "chat" / path, "--data-dir", real_data / "chat" / folder]
    glm("--load", "tiny", flags, "--train-iters", 4, "--lr", 3e-3, "--video-max-frames", 4, "--save", tmp_path)
    assert steps(tmp_path)[-1] < steps(tmp_path)[0]


def test_check_reports_every_bad_row_and_the_overlap(glm, base, tmp_path):
    rows = [chat("Seen?"), chat("<image>"), chat("Long?", "y" * 99), {"messages": 3}]
    training, held_out = write_lines(tmp_path / "a.jsonl", rows), tmp_path / "b.json"
    held_out.write_text(json.dumps([chat("Seen?", "No", id="twin")]))
    printed = glm.refuses(
        "check", "--load", base, "--data-path", training, "--eval-data-path", held_out, "--seq-length", 50
    )
    for expected in (
        "line 2",
        "line 4",
        "line 3: it needs 115 tokens, and --seq-length is 50",
        "every row of",
        "<think></think>\n⟦Yes<|user|>⟧",
    ):
        assert expected in printed


def test_it_learns_to_call_a_tool(glm, base, tmp_path):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"x": 1}'}}]}
    row = {"messages": [{"role": "user", "content": "Go."}, call], "tools": [{"name": "f"}]}
    data = write_lines(tmp_path / "tools.jsonl", [row])
    flags = ["--data-path", data, "--eval-data-path", data, "--no-eval-first", "--train-iters", 40, "--lr", 5e-3]
    glm("--load", base, flags, "--save", tmp_path / "run")
    expected = "<tool_call>f\n<arg_key>x</arg_key>\n<arg_value>1</arg_value>\n</tool_call>"
    assert read_lines(tmp_path / "run/predictions.jsonl")[0]["prediction"] == expected
    assert '<tools>\n{"name": "f"}' in glm("check", "--load", base, "--data-path", data)
