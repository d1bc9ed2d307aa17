"""Other trainers' forms and fields: each is honoured, refused or listed."""

import copy
import json
import re

import pyarrow.parquet
import pytest
from transformers import AutoProcessor

from tests.glm4v_moe.opened import conversations
from tests.glm4v_moe.test_videos import write_video
from tests.helpers import ROOT, noise, write_lines
from tunebook import BadRow, InputError
from tunebook.data import Fields, LeftOut
from tunebook.recipes.glm4v_moe.config import Config
from tunebook.recipes.glm4v_moe.inputs.scoring import judge_of
from tunebook.vlm import is_conversation, parse_conversation, read_conversation

EMPTY = "<think></think>\n"
CALL = {"name": "f", "arguments": {"x": 1}}
CALL_TEXT = "<tool_call>f\n<arg_key>x</arg_key>\n<arg_value>1</arg_value>\n</tool_call>"


def user(content="Q", **fields):
    return {"role": "user", "content": content, **fields}


def assistant(content="A", **fields):
    return {"role": "assistant", "content": content, **fields}


def row(*turns, **fields):
    return {"messages": [*turns] or [user(), assistant()], **fields}


def boxed(answer, objects, question="<image>Q", images=("a.png",)):
    return row(user(question), assistant(answer), images=[*images], objects=objects)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("conversations")
    noise(folder / "a.png", 200, 100)
    noise(folder / "b.png", 50, 40)
    return folder


@pytest.fixture(scope="module")
def processor(base):
    return AutoProcessor.from_pretrained(base)


@pytest.fixture
def shown(processor, folder):
    """A row as `check` shows it, with each image as its number of tokens."""

    def show(given, labelled=True, **settings):
        path = write_lines(folder / "rows.jsonl", [given])
        dataset = conversations(path, processor, Config(**settings), labelled=labelled)
        text = dataset.show(dataset.load(0, 0)).removeprefix("[gMASK]<sop>")
        return re.sub(r"<\|begin_of_image\|><\|image\|>x(\d+)<\|end_of_image\|>", r"[\1]", text)

    return show


def targets(text):
    return [each.removeprefix(EMPTY).removesuffix("<|user|>") for each in re.findall("⟦(.*?)⟧", text, re.DOTALL)]


def unused(given, folder):
    read_conversation(fields := Fields(given, folder), pairs=True)
    return sorted(fields.unused())


@pytest.mark.parametrize(
    "given",
    [
        {"prompt": "Q", "completion": "A"},
        {"prompt": [user()], "completion": [assistant()], "label": True},
        {"question": "Q", "answer": "A", "kto_tag": "true", "weight": 1.0},
        {"input": "Q", "output": ["A"]},
        {"conversation": [{"assistant": "A", "human": "Q"}]},
        row(user([{"type": "text", "value": "Q"}], loss_weight=0.0), assistant([{"type": "text", "value": "A"}])),
        row(user(loss=False), assistant(None, refusal="A", weight=1)),
        {"messages": json.dumps([user(), assistant()]), "images": "", "history": "", "objects": ""},
    ],
)
def test_forms_of_one_exchange(given, shown, folder):
    assert shown(given) == f"<|user|>\nQ<|assistant|>\n⟦{EMPTY}A<|user|>⟧"
    assert unused(given, folder) == []


@pytest.mark.parametrize(
    "given",
    [
        row(images=["b.png"]),
        row(user(images=["b.png"]), assistant()),
        row(user([{"image": "b.png"}, {"text": "Q"}]), assistant()),
        row(user([{"type": "image_url", "value": "b.png"}, "Q"]), assistant()),
        row(user([{"type": "image", "image": "./b.png"}, "Q"]), assistant(), images=["b.png"]),
        row(user([{"type": "image", "index": 0, "text": None}, "Q"]), assistant(), images='["b.png"]'),
    ],
)
def test_forms_of_one_image(given, shown, folder):
    assert shown(given).startswith("<|user|>\n[2]Q<|assistant|>") and unused(given, folder) == []


def test_images_go_where_their_index_or_their_turn_says(shown):
    parts = [{"type": "image", "index": 1}, {"type": "image", "index": 0}]
    assert "[2][10]<|assistant|>" in shown(row(user(parts), assistant(), images=["a.png", "b.png"]))
    assert "<|user|>⟧\n[2]More" in shown(row(user(), assistant(), user("More", images=["b.png"]), assistant()))


@pytest.mark.parametrize("name", ["loss", "weight", "loss_weight", "loss_scale", "step_loss_mask", "train", "training"])
@pytest.mark.parametrize("off", [False, 0.0, "false"])
def test_an_answer_without_loss_is_only_context(name, off, shown):
    text = shown(row(user(), assistant("wrong", **{name: off}), user(), assistant("right")), system="S")
    assert "wrong" in text and targets(text) == ["right"]


def test_a_sample_ends_with_its_last_supervised_answer(shown):
    given = row(user(), assistant("right"), user("<image>"), assistant("wrong", loss=False), images=["a.png"])
    assert shown(given) == f"<|user|>\nQ<|assistant|>\n⟦{EMPTY}right<|user|>⟧"
    assert "[10]" in shown(given, labelled=False)


def test_only_the_completion_of_a_prompt_is_learned(shown):
    assert targets(shown({"prompt": [user(), assistant("old"), user()], "completion": [assistant()]})) == ["A"]


@pytest.mark.parametrize(
    "given",
    [
        *(row(user(), assistant(**{name: "why"})) for name in ("reasoning_content", "reasoning", "thinking")),
        row(user(), assistant(reasoning="why", reasoning_content="why")),
        row(user(), assistant([{"type": "thinking", "thinking": "why"}, {"type": "text", "text": "A"}])),
        {"query": "Q", "reasoning": "why", "response": "A"},
    ],
)
def test_reasoning_under_any_name(given, shown):
    assert targets(shown(given)) == ["<think>why</think>\nA"]


def test_a_row_or_a_question_chooses_its_thinking_mode(shown):
    answer = assistant(reasoning="why")
    plain = f"<|user|>\nQ/nothink<|assistant|>\n{EMPTY}⟦A<|user|>⟧"
    assert shown(row(user("Q/nothink"), answer)) == plain
    assert shown(row(user(), answer, chat_template_kwargs={"enable_thinking": False})) == plain
    assert targets(shown(row(user(), answer, enable_thinking=True), thinking=False)) == ["<think>why</think>\nA"]
    mixed = shown(row(user("Q/nothink"), assistant(), user(), answer))
    assert mixed == f"{plain}\nQ<|assistant|>\n⟦<think>why</think>\nA<|user|>⟧"
    assert shown(row(user("Q/nothink")), labelled=False) == plain.partition("⟦")[0]


def test_system_is_for_rows_without_their_own(shown):
    assert shown(row(), system="flag").startswith("<|system|>\nflag<|user|>")
    assert shown(row(system="own"), system="flag").startswith("<|system|>\nown<|user|>")


def test_limits_on_pixels_hold_for_a_row_or_a_part(shown):
    parts = [{"type": "image", "image": "a.png", "max_pixels": 28 * 28}, {"type": "image", "image": "a.png"}]
    assert "[1][10]" in shown(row(user(parts), assistant()))
    assert "[1][32]" in shown(row(user(parts), assistant(), chat_template_kwargs={"min_pixels": 112 * 224}))
    low = {"type": "image_url", "image_url": {"url": "a.png", "detail": "low"}}
    assert f"[{26 * 13}]" in shown(row(user([low]), assistant()), min_pixels=10**6)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (boxed("<ref-object> <bbox>", {"ref": ["cat"], "bbox": [[20, 10, 100, 100]]}), "cat {[[100,100,500,1000]]}"),
        (boxed("<bbox><bbox>", {"bbox": [[0, 0, 2, 2], [50, 50]]}), "{[[0,0,10,20],[250,500]]}"),
        (boxed("<bbox>", {"bbox": [[0.1, 0.2, 0.3, 0.4]], "bbox_type": "norm1"}), "{[[100,200,300,400]]}"),
        (
            boxed("<bbox>", '[{"bbox": [[1, 2, 3, 4], [5, 6, 7, 8]], "bbox_type": "norm_1000"}]'),
            "{[[1,2,3,4],[5,6,7,8]]}",
        ),
        (boxed("<|begin_of_box|><bbox><|end_of_box|>", {"bbox": [[0, 0, 201, 50]]}), "{[[0,0,1000,500]]}"),
        (
            boxed(
                "<bbox>", {"bbox": [[0, 0, 20, 10], [5, 4, 25, 40]], "image_id": [0, 1]}, "<bbox>", ["a.png", "b.png"]
            ),
            "{[[100,100,500,1000]]}",
        ),
    ],
)
def test_boxes_are_written_in_thousandths(given, expected, shown):
    assert targets(shown(given)) == [expected.replace("{", "<|begin_of_box|>").replace("}", "<|end_of_box|>")]


@pytest.mark.parametrize(
    "turn",
    [
        assistant(None, function_call=CALL | {"arguments": '{"x": 1}'}),
        assistant(None, tool_calls=[{"id": "1", "type": "function", "function": CALL}]),
        assistant([{"type": "tool_call", "value": json.dumps(CALL)}]),
    ],
)
def test_calls_and_their_declarations(turn, shown, folder):
    given = row(
        user(), turn, {"role": "tool", "tool_call_id": "1", "content": "2"}, assistant(), functions=[{"name": "f"}]
    )
    assert targets(shown(given)) == [CALL_TEXT + "<|observation|>", "A"] and unused(given, folder) == []
    assert '{"type": "function", "function": {"name": "f"}}' in shown(given)


@pytest.mark.parametrize(
    ("content", "images"), [("See <image>", ["b.png"]), (["See ", {"type": "image", "image": "b.png"}], [])]
)
def test_a_tool_may_return_a_picture(content, images, shown):
    turns = user(), assistant("", tool_calls=[CALL]), {"role": "tool", "content": content}, assistant()
    assert "<tool_response>\nSee [2]\n</tool_response>" in shown(row(*turns, images=images))


def test_a_tools_list_of_values_stays_a_list(shown):
    turns = user(), assistant("", tool_calls=[CALL]), {"role": "tool", "content": [12, 7, 30]}, assistant()
    assert "[12, 7, 30]" in shown(row(*turns))


def test_scorers_see_a_call_as_the_model_writes_it_and_no_unfinished_thought(processor, tmp_path):
    config = Config(metric=("exact", "checks"))
    called = row(user(), assistant("", tool_calls=[CALL]), checks=[{"type": "present", "text": "arg_key"}])
    dataset = conversations(write_lines(tmp_path / "rows.jsonl", [called]), processor, config)
    outputs = [(CALL_TEXT.strip(), True), ("", True), (f"<think>{CALL_TEXT}", False)]
    scores = judge_of(dataset.records, config, dataset.chat).score(0, outputs, config.scorers)
    assert scores == [{"exact": 1, "checks": 1}, *[{"exact": 0, "checks": 0}] * 2]


def test_a_question_may_have_many_boxes(glm, base, folder, tmp_path):
    asked = row(user("<image>" + "<bbox>" * 9), images=["a.png"], objects={"bbox": [[0, 0, 1, 1]] * 9})
    glm(
        "predict",
        "--load",
        base,
        "--data-path",
        write_lines(folder / "boxes.jsonl", [asked]),
        "--max-new-tokens",
        2,
        "--save",
        tmp_path,
    )
    assert (tmp_path / "predictions.jsonl").read_text().count("\n") == 1


def test_arrows_padding_is_dropped_and_a_written_null_is_kept(processor, tmp_path):
    def learned(path):
        dataset = conversations(path, processor, Config())
        return targets(dataset.show(dataset.load(0, 0)))[0]

    rows = [row(user(), assistant("", tool_calls=[CALL | {"arguments": {name: 1}}])) for name in "xy"]
    pyarrow.parquet.write_table(table := pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    assert learned(tmp_path / "rows.parquet") == CALL_TEXT + "<|observation|>"
    assert "<arg_value>null" in learned(write_lines(tmp_path / "rows.jsonl", table.to_pylist()))


PAIRS = [
    {"conversations": [{"from": "human", "value": "Q"}], "chosen": {"from": "gpt", "value": "A"}, "rejected": "B"},
    {"prompt": "Q", "chosen": [user(), assistant()], "rejected": [user(), assistant("B")]},
    {"prompt": [user()], "chosen": [assistant()], "rejected": [assistant("B")]},
    {"chosen": [user(), assistant()], "rejected": [user(), assistant("B")]},
    {"instruction": "Q", "chosen": "A", "rejected": "B"},
    {"query": "Q", "response": "A", "rejected_response": "B"},
    {"chosen_messages": [user(), assistant()], "rejected_messages": [user(), assistant("B")]},
    {"input": row(user()), "preferred_output": [assistant()], "non_preferred_output": [assistant("B")]},
    row(rejected_response="B"),
    row(rejected_response=["B"]),
    row(rejected_messages=json.dumps([user(), assistant("B")])),
]


@pytest.mark.parametrize("given", PAIRS)
def test_forms_of_one_pair(given, shown, folder):
    chosen, rejected = (f"[gMASK]<sop>{shown(row(user(), assistant(text)))}" for text in "AB")
    assert shown(given, objective="dpo") == f"chosen:\n{chosen}\nrejected:\n{rejected}"
    assert unused(given, folder) == ["prompt"] * (given.get("prompt") == "Q")  # which both sides repeat


def test_the_turns_that_a_pair_shares_are_context(shown, folder):
    earlier = [user("<image>P"), assistant("old"), user()]
    repeated = {"rejected_messages": [*earlier, assistant("B")], "rejected_images": ["a.png"]}
    forms = [row(*earlier, assistant(), **each) for each in ({"rejected_response": "B"}, repeated)]
    forms.append({"prompt": earlier, "chosen": [assistant()], "rejected": [assistant("B")]})
    for given in (form | {"images": ["a.png"]} for form in forms):
        text = shown(given, objective="dpo", system="S")
        assert targets(text) == ["A", "B"] and unused(given, folder) == []
        assert text.count("<|system|>\nS<|user|>\n[") == text.count("old") == 2


def test_a_pair_may_differ_in_several_turns(shown):
    called = [user(), assistant(None, tool_calls=[CALL]), {"role": "tool", "content": "1"}, assistant()]
    assert targets(shown(row(*called, rejected_response="B"), objective="dpo")) == [
        CALL_TEXT + "<|observation|>",
        "A",
        "B",
    ]


def test_a_pair_of_equal_answers_is_left_out(folder):
    with pytest.raises(LeftOut, match="chosen and rejected answers are the same"):
        unused(row(rejected_response="A"), folder)


def test_a_rejected_answer_that_was_cut_has_no_stop_token(shown):
    assert shown(row(rejected_response="B", rejected_is_cut=True), objective="dpo").endswith(f"⟦{EMPTY}B⟧")


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (row(), "it has no rejected answer"),
        (row(user(), rejected_response="B"), "needs a chosen and a rejected answer"),
        (row(rejected_response="B", rejected="C"), "rejected answers in rejected and rejected_response"),
        (row(rejected_response=["B", "C"]), "lists 2 answers"),
        (row(rejected_messages=[user("R"), assistant("B")]), "first differ in turn 1, which is no answer"),
        (row(rejected_response="B", images=["a.png"], rejected_images=["b.png"]), "inputs of its own"),
        (row(images=["a.png"], rejected_images=["b.png"]), "inputs of its own"),
        (row(rejected_response="B", rejected_is_cut="maybe"), "must be true or false"),
    ],
)
def test_a_row_that_is_no_pair_says_why(given, cause, shown):
    with pytest.raises(InputError, match=cause):
        shown(given, objective="dpo")


@pytest.mark.parametrize("given", PAIRS)
def test_the_flag_that_a_preference_pair_names_trains_on_the_chosen_answer(given, shown):
    with pytest.raises(InputError, match="preference pair") as refusal:
        shown(given)
    ignored = re.findall(r"--ignore-fields (\w+)", str(refusal.value))
    assert shown(given, ignore_fields=tuple(ignored)) == shown(row())


@pytest.mark.parametrize(
    "given", [row(label=False), row(label="False"), row(kto_tag=0), row(weight=0), row(user(), assistant(loss=False))]
)
def test_a_bad_answer_is_left_out_but_its_question_is_still_answered(given, folder):
    with pytest.raises(LeftOut):
        read_conversation(Fields(given, folder))
    assert read_conversation(Fields(given, folder), labelled=False).has_answer


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (row(user(), assistant(loss_scale=0.5)), "--ignore-fields loss_scale"),
        (row(user(), assistant(train_detail=[{"begin_offset": 0}])), "--ignore-fields train_detail"),
        (row(user(), assistant([{"text": "a", "train": False}, {"text": "b"}])), "a part of an answer"),
        (row(user(), assistant(), {"role": "tool_call", "content": CALL, "loss": False}), "marked differently"),
        (row(max_pixels="7.840"), "max_pixels cannot be 7.840"),
        (row(label=0), "--columns label=kto_tag"),
        (row(completion_mask=[0, 1]), "already tokenised"),
        (row(chat_template_kwargs={"response_prefix": "x"}), "--ignore-fields response_prefix"),
        (row(enable_thinking="auto"), "true or false"),
        (row(user(audio="a.wav"), assistant()), "audio"),
        (row(user([{"type": "input_audio"}]), assistant()), "audio"),
        (row(user([{"image": "a.png", "resized_width": 28}]), assistant()), "resized_width"),
        (row(user([{"image": "a.png"}]), assistant(), images=["b.png"]), "have b.png in that place"),
        (row(user(), assistant("The tag </think> ends it.")), "stray </think>"),
        (row(user(), assistant("<think>never closed")), "stray <think>"),
        (row(user(), assistant("<think>a</think>A", reasoning="b")), "both in a field"),
        (row(user(), assistant("<bbox>")), "no objects"),
        (boxed("<bbox><bbox>", {"bbox": [[0, 0, 1, 1]]}), "2 <bbox> marker(s) but 1"),
        (boxed("<bbox>", {"bbox": [[0, 0, 500, 500]]}), "outside 200 x 100"),
        (boxed("<bbox>", {"bbox": [[50, 50, 10, 10]]}), "[left, top, right, bottom]"),
        (boxed("<bbox>", {"bbox": [[0, 0, 1, 1]], "image_id": [1]}), "has 1 image(s)"),
    ],
)
def test_what_cannot_be_honoured_is_a_bad_row(given, cause, shown):
    with pytest.raises(InputError, match=re.escape(cause)):
        shown(given)


def test_other_fields_are_listed_at_every_depth(folder):
    image = {"type": "image_url", "image_url": {"url": "a.png", "size": 1}, "crop": 1}
    given = row(
        user([image], name="Ann"), assistant(thinking=True), fps=0, label="cat", objects={"bbox": [[0, 0, 1, 1]]}
    )
    expected = ["content.crop", "content.image_url.size", "name", "thinking"]
    assert unused(given, folder) == ["fps", "label", *(f"messages.{name}" for name in expected), "objects"]


@pytest.mark.parametrize(
    "given",
    [
        row(user(), assistant(train=False), user(), assistant()),
        row(label=False),
        row(enable_thinking=False),
        row(user("<image>"), assistant(), images=["a.png"], max_pixels=784),
        row(user("<video>"), assistant(), videos=[["a.png", "a.png"]]),
        row(user([{"video": "a.png", "video_start": 1}]), assistant()),
        row(user(), assistant(tool_calls=[CALL]), {"role": "tool", "content": "<image>"}, images=["a.png"]),
        boxed("<bbox>", {"bbox": [[0, 0, 1, 1]]}),
    ],
)
def test_a_caller_that_knows_only_messages_is_refused_the_rest(given, folder):
    before = copy.deepcopy(given)
    with pytest.raises(BadRow):
        parse_conversation(given, folder)
    assert given == before
    read_conversation(Fields(given, folder), labelled=False)


def test_parse_conversation_takes_from_fields_and_not_from_a_dict(folder):
    given = row(images=["a.png"], source="web")
    fields = Fields(given, folder)
    assert parse_conversation(given, folder, place_unmarked=True) == parse_conversation(
        fields, folder, place_unmarked=True
    )
    assert given == row(images=["a.png"], source="web") and fields == {"source": "web"}
    assert is_conversation({"prompt": [user()]}) and not is_conversation({"prompt": "Read.", "text": "A"})


def test_the_examples_in_the_docs_load_with_no_field_left_over(shown, folder):
    for name in ("frames/1.png", "frames/2.png"):
        noise(folder / name, 28, 28)
    write_video(folder / "a.mp4", range(10))
    lines = re.findall(r'^\{".*', (ROOT / "docs/conversations.md").read_text(), re.MULTILINE)
    assert len(lines) == 19
    for line in lines:
        example, objective = json.loads(line), "dpo" if '"rejected' in line else "sft"
        assert targets(shown(example, objective=objective)) and unused(example, folder) == []
