"""What is evaluated on is never trained on: in one run, and along a chain of runs."""

import re
import shutil

import pytest
from PIL import Image

from tests.helpers import Recipe, noise, read_json, read_lines, steps, write_lines
from tunebook import InputError, RunConfig
from tunebook.data import Reader, open_evaluation, open_training
from tunebook.recipes.glm4v_moe.model.tiny import write_tiny
from tunebook.sources.run_files import SEEN_FILE

glm = Recipe("glm4v_moe")
BRIEF = ["--train-iters", 1, "--no-eval-first", "--max-new-tokens", 2]
TEXTS = Reader(parse=lambda row: row.take_text("text"))  # as a user's own recipe may have it


@pytest.fixture(scope="module")
def base_model(tmp_path_factory):
    write_tiny(folder := tmp_path_factory.mktemp("base"))
    return folder


def asked(number, answer="A", **fields):
    return {"id": f"r{number}", "query": f"Question {number}?", "response": answer, **fields}


def ids(path):
    return {row["id"] for row in read_lines(path)}


def validated(run):
    return set(re.findall(r"\.jsonl, line \d+, id '(\w+)'", (run / "validation.txt").read_text()))


def test_a_few_repeats_are_left_out_as_if_they_were_not_in_the_file(base_model, tmp_path):
    rows = [*map(asked, range(6))]
    test = write_lines(tmp_path / "b.jsonl", [asked(9), asked(2, "other", query=" Question  2?")])
    runs = {"repeats": rows, "clean": rows[:2] + rows[3:]}
    for name, own in runs.items():
        flags = ["--data-path", write_lines(tmp_path / f"{name}.jsonl", own), "--eval-data-path", test, *BRIEF]
        printed = glm("--load", base_model, flags, "--save", tmp_path / name)
        assert ("1 training row(s) are left out" in printed) == (name == "repeats")
    assert steps(tmp_path / "repeats") == steps(tmp_path / "clean")
    assert read_json(tmp_path / "repeats/eval.json") == read_json(tmp_path / "clean/eval.json")


def test_many_repeats_stop_and_the_card_owns_up_to_them(base_model, tmp_path):
    rows = [*map(asked, range(20))]
    flags = [
        "--data-path",
        write_lines(tmp_path / "a.jsonl", rows),
        "--eval-data-path",
        write_lines(tmp_path / "b.jsonl", rows[:8]),
    ]
    flags += ["--load", base_model]
    for verb in (["check"], [*BRIEF, "--save", tmp_path / "stops"]):
        assert "8 of 20 training rows have the same input" in glm.refuses(verb, flags)
    assert "training on 12 samples" in glm(flags, BRIEF, "--on-bad-row", "skip", "--save", tmp_path / "skips")
    glm(flags, BRIEF, "--allow-overlap", "--save", tmp_path / "kept")
    assert "**The model was trained on 8 of these samples" in (tmp_path / "kept/export/README.md").read_text()
    assert "trained on 8" not in (tmp_path / "skips/export/README.md").read_text()
    assert "have been trained on already" in glm.refuses(
        flags, BRIEF, "--load", tmp_path / "kept", "--on-bad-row", "skip", "--save", tmp_path / "next"
    )


def test_rows_that_share_only_an_image_stay_and_the_rest_is_scored_too(base_model, tmp_path):
    for name, seed in (("a", 0), ("copy", 0), ("b", 1)):
        noise(tmp_path / f"{name}.png", 30, 30, seed)
    training = write_lines(tmp_path / "a.jsonl", [asked(0, images=["a.png"])])
    test = write_lines(tmp_path / "b.jsonl", [asked(1, images=["copy.png"]), asked(0, "Bb", images=["b.png"])])
    glm("--load", base_model, "--data-path", training, "--eval-data-path", test, BRIEF, "--save", tmp_path / "run")
    scores, new = read_json(tmp_path / "run/eval.json"), read_lines(tmp_path / "run/predictions.jsonl")[1]
    assert scores["unseen/samples"] == 1 and scores["unseen/loss"] == pytest.approx(new["loss"] / new["loss_tokens"])
    glm("eval", "--load", tmp_path / "run", "--eval-data-path", test, "--save", tmp_path / "again")
    assert read_json(tmp_path / "again/eval.json").keys() == scores.keys() and "trained_on" not in scores


def test_held_out_rows_stay_so_along_a_chain_of_runs(base_model, tmp_path):
    data = write_lines(tmp_path / "data.jsonl", rows := [*map(asked, range(25))])
    glm("--load", base_model, "--data-path", data, "--val-ratio", 0.2, BRIEF, "--save", tmp_path / "first")
    assert len(held_out := validated(tmp_path / "first")) == 5
    write_lines(data, [asked(99), *reversed(rows)])

    def mined(run):
        glm("pairs", "--load", tmp_path / run, "--data-path", data, "--draws", 0, "--save", tmp_path / f"{run}-pairs")
        path = tmp_path / f"{run}-pairs/pairs.jsonl"
        assert ids(path) == ids(data) - held_out
        return path

    pairs = ["--objective", "dpo", "--data-path", mined("first"), "--val-ratio", 0.2]
    glm("--load", tmp_path / "first/export", pairs, BRIEF, "--save", tmp_path / "second")
    assert ids(tmp_path / "second/predictions.jsonl") == held_out
    mined("second")
    glm("--load", tmp_path / "second", "--data-path", data, "--val-ratio", 0.2, BRIEF, "--save", tmp_path / "third")
    assert validated(tmp_path / "third") == held_out
    printed = glm("check", "--load", tmp_path / "third", "--data-path", data)
    assert "5 training row(s) are left out" in printed

    moved = shutil.copytree(tmp_path / "first/export", tmp_path / "elsewhere/model")
    assert "would split" in glm.refuses("check", "--load", moved, "--data-path", data, "--val-ratio", 0.2)
    (tmp_path / "first/seen-rows.npz").unlink()  # as in a run of an earlier version
    assert "has changed since" in glm.refuses("pairs", "--load", tmp_path / "first", "--data-path", data)
    write_lines(data, rows)
    assert "5 training row(s) are left out" in glm(
        "pairs", "--load", tmp_path / "first", "--data-path", data, "--draws", 0
    )


def test_a_continued_run_validates_only_on_rows_that_its_base_never_had(base_model, tmp_path):
    data = write_lines(tmp_path / "data.jsonl", map(asked, range(20)))
    glm("--load", base_model, "--data-path", data, BRIEF, "--save", tmp_path / "first")
    flags = ["--load", tmp_path / "first", "--data-path", data, "--val-ratio", 0.2, *BRIEF, "--save", tmp_path / "next"]
    assert "the run in --load has trained on these rows" in glm.refuses(flags)
    write_lines(data, map(asked, range(30)))
    glm(flags)
    assert len(found := validated(tmp_path / "next")) == 5 and found <= {f"r{n}" for n in range(20, 30)}


def texts(records):
    return [records[index] for index in range(len(records))]


def write_texts(path, *values, **fields):
    path.parent.mkdir(parents=True, exist_ok=True)
    return write_lines(path, [{"text": value, **fields} for value in values])


def test_any_reader_keeps_copies_of_a_row_on_one_side(tmp_path):
    training, test = write_texts(tmp_path / "a.jsonl", *"abc"), write_texts(tmp_path / "b.jsonl", "b", id=7)
    assert texts(open_training(RunConfig(data_path=training, eval_data_path=test), TEXTS)[0]) == ["a", "c"]
    both = open_training(RunConfig(data_path=write_texts(training, *"abcdefgh" * 2), val_ratio=0.25), TEXTS)
    assert [len(side) for side in both] == [12, 4] and {*texts(both[0])}.isdisjoint(texts(both[1]))


@pytest.mark.parametrize("form", ["glob", "folder", "deeper", "split folders", "column"])
def test_rows_of_no_known_split_stop_until_a_flag_chooses(tmp_path, form):
    names = {"deeper": ["train.jsonl", "test.jsonl", "extra/a.jsonl"]}.get(
        form, ["train.jsonl", "test.jsonl", "extra.jsonl"]
    )
    path = tmp_path / "*.jsonl" if form == "glob" else tmp_path
    if form == "column":
        path = write_lines(tmp_path / "a.jsonl", [{"text": name, "split": name} for name in ("train", "test", "extra")])
    for name in names if form != "column" else ():
        word = re.match(r"\w+", name)[0]
        write_texts(tmp_path / (f"{word}/rows.jsonl" if form == "split folders" else name), word)
    with pytest.raises(InputError, match="Choose, as in --splits") as refusal:
        open_training(RunConfig(data_path=path), TEXTS)
    with pytest.raises(InputError, match="Choose, as in --splits"):
        open_evaluation(RunConfig(eval_data_path=path), TEXTS)

    name = re.search(r"--splits (\S+)=train", str(refusal.value))[1]
    for choice, expected in (("train", [{"train", "extra"}, {"test"}]), ("skip", [{"train"}, {"test"}])):
        found = open_training(RunConfig(data_path=path, splits=(f"{name}={choice}",)), TEXTS)
        assert [{*texts(side)} for side in found] == expected


def test_copies_of_evaluation_images_count_as_those_images(base_model, tmp_path):
    for number in range(4):
        photo = Image.open(noise(tmp_path / "small.png", 4, 4, number)).resize((96, 96), Image.Resampling.BICUBIC)
        photo.save(tmp_path / f"{number}.png")
        photo.resize((64, 64)).save(tmp_path / f"{number}.jpg", quality=90)
    training = [asked(question, images=[f"{image}.jpg"]) for question, image in ((0, 0), (9, 1), (2, 3))]
    test = [asked(number, images=[f"{number}.png"]) for number in range(3)]
    flags = ["--data-path", write_lines(tmp_path / "a.jsonl", training), "--load", base_model, *BRIEF]
    flags += ["--eval-data-path", write_lines(tmp_path / "b.jsonl", test)]
    assert "near-duplicates of evaluation rows: " + f"{tmp_path}/a.jsonl, line 1\n" in glm(
        flags, "--save", tmp_path / "run"
    )
    assert read_json(tmp_path / "run/eval.json")["unseen/samples"] == 2
    glm(flags, "--allow-overlap", "--save", tmp_path / "kept")
    scores = read_json(tmp_path / "kept/eval.json")
    assert (scores["trained_on"], scores["unseen/samples"]) == (1, 1)


def test_a_group_on_both_sides_is_scored_apart(tmp_path):
    test = write_lines(tmp_path / "b.jsonl", [{"text": "b", "group": "1"}, {"text": "c", "group": 2}])
    config = RunConfig(data_path=write_texts(tmp_path / "a.jsonl", "a", group=1), eval_data_path=test)
    scores = open_training(config, TEXTS)[1].sources.scores({0: {}, 1: {"n": 2}}, lambda rows: {"rows": rows})
    assert scores == {"unseen/rows": [{"n": 2}]}


def test_training_on_nothing_but_copies_of_evaluation_images_stops(base_model, tmp_path):
    for number in range(8):
        Image.open(noise(tmp_path / f"{number}.png", 4, 4, number)).resize((64, 64)).save(tmp_path / f"{number}.png")
    Image.open(tmp_path / "0.png").save(tmp_path / "copy.bmp")
    train = write_lines(tmp_path / "train.jsonl", [asked(0, images=["copy.bmp"])])
    test = write_lines(tmp_path / "test.jsonl", [asked(0, images=[f"{number}.png"]) for number in range(8)])
    flags = ["--load", base_model, "--data-path", train, "--eval-data-path", test, *BRIEF, "--save", tmp_path / "run"]
    assert "is a copy of an evaluation row" in glm.refuses(flags)


@pytest.fixture
def unrecorded(base_model, tmp_path):
    """A run without a record of its rows, as earlier versions wrote them."""

    def train(*flags):
        glm("--load", base_model, *flags, *BRIEF, "--save", tmp_path / "old")
        (tmp_path / "old" / SEEN_FILE).unlink()
        return ["--load", tmp_path / "old", *BRIEF, "--save", tmp_path / "new"]

    return train


def test_an_unrecorded_run_whose_data_has_moved_gets_no_new_split(unrecorded, tmp_path):
    flags = unrecorded("--data-path", data := write_lines(tmp_path / "a.jsonl", map(asked, range(20))))
    assert "is not known" in glm.refuses(flags, "--data-path", data.rename(tmp_path / "b.jsonl"), "--val-ratio", 0.3)


def test_an_unrecorded_runs_rows_count_without_a_split_too(unrecorded, tmp_path):
    first, second, both = (
        write_lines(tmp_path / f"{start}-{end}.jsonl", map(asked, range(start, end)))
        for start, end in ((0, 20), (20, 24), (0, 24))
    )
    flags = unrecorded("--data-path", first, "--eval-data-path", second)
    other = write_lines(tmp_path / "other.jsonl", map(asked, range(30, 40)))
    assert "trained on already" in glm.refuses(flags, "--data-path", other, "--eval-data-path", first)
    assert "4 training row(s) are left out" in glm(flags, "--data-path", both)


def test_a_named_source_is_not_dropped_for_its_name(base_model, tmp_path):
    files = [
        write_lines(tmp_path / name, map(asked, range(n, n + 5)))
        for n, name in [(0, "a.jsonl"), (5, "blood_test.jsonl")]
    ]
    flags = ["--load", base_model, "--data-path", *files, "--val-ratio", 0.2, *BRIEF, "--save", tmp_path / "run"]
    assert "--splits blood_test.jsonl=train" in glm.refuses(flags)
    assert "training on 8 samples" in glm(flags, "--splits", "blood_test.jsonl=train")


def test_a_split_does_not_stop_at_chats_that_go_on_in_a_further_row(base_model, tmp_path):
    def chat(*texts):
        return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]}

    rows = [row for n in range(50) for row in (chat(f"Q{n}", "A"), chat(f"Q{n}", "A", "And?", "B"))]
    flags = ["--data-path", write_lines(tmp_path / "a.jsonl", rows), "--val-ratio", 0.4, *BRIEF]
    assert (
        int(
            re.search(
                r"(\d+) training row.s. are left out", glm("--load", base_model, flags, "--save", tmp_path / "run")
            )[1]
        )
        > 5
    )


def test_later_copies_of_images_keep_to_their_side(base_model, tmp_path):
    for number in range(10):
        picture = Image.open(noise(tmp_path / "small.png", 6, 6, number)).resize((64, 64))
        for suffix in ("png", "jpg"):
            picture.save(tmp_path / f"{number}.{suffix}", quality=95)

    def train(name, load, *suffixes):
        rows = [asked(f"{n}{suffix}", images=[f"{n}.{suffix}"]) for suffix in suffixes for n in range(10)]
        data = write_lines(tmp_path / f"{name}.jsonl", rows)
        glm("--load", load, "--data-path", data, "--val-ratio", 0.3, BRIEF, "--save", tmp_path / name)
        return validated(tmp_path / name)

    first = train("first", base_model, "png")
    assert train("second", tmp_path / "first", "png", "jpg") == first | {name.replace("png", "jpg") for name in first}
