import re

import pytest
import torch
from PIL import Image
from transformers import (
    AutoImageProcessor,
    AutoModel,
    AutoModelForImageClassification,
    Dinov2Config,
    Dinov2ForImageClassification,
    ViTConfig,
    ViTForImageClassification,
)

from tests.helpers import (
    assert_same_gradients,
    assert_same_training,
    changed_tensors,
    figures,
    read_json,
    read_lines,
    steps,
    tensors,
)
from tunebook.model.parameters import count_parameters
from tunebook.recipes.vision_petl import trainer
from tunebook.recipes.vision_petl.classifier import Classifier
from tunebook.recipes.vision_petl.config import Config
from tunebook.recipes.vision_petl.freeze import GROUPS, freeze
from tunebook.recipes.vision_petl.model.backbone import Backbone
from tunebook.recipes.vision_petl.model.class_token import skip_unread_tokens
from tunebook.recipes.vision_petl.model.loading import load_model
from tunebook.recipes.vision_petl.model.methods import METHODS, attach, choose_methods
from tunebook.sources.models import find_source
from tunebook.weights.overlays import CheckpointReader, stored_name

ARCHITECTURES = ["vit", "dinov2"]
MERGEABLE = ["linear", "full", "bitfit", "lora", "ssf", "lora+ssf+bitfit"]
ENTRIES = [*METHODS, "lora+ssf+bitfit", "lora:2,0,4+adapter:3+prompt+prompt-shallow+side"]
GRID = [(architecture, entry) for entry in ENTRIES for architecture in ARCHITECTURES]
# Each method on one architecture, in turns. `scale` takes the other.
DIAGONAL = [(ARCHITECTURES[(number - ENTRIES.index("utuning")) % 2], entry) for number, entry in enumerate(ENTRIES)]
CASES = [*DIAGONAL, ("dinov2-swiglu", "lora+ssf+bitfit")]
OTHER_CASES = [case for case in GRID if case not in CASES]
AUGMENTED = ["--no-whole-image", "--mirror"]
# Softmax ignores a shift of all keys, and nothing masks patches.
NO_GRADIENT = re.compile(r"k_proj(\.bias|\.shift)|mask_token")


def trainable_in_base(architecture, entry):
    """At ViT-B/16's sizes, without the head."""
    with torch.device("meta"):
        if architecture == "vit":
            model = ViTForImageClassification(ViTConfig())
        else:
            model = Dinov2ForImageClassification(Dinov2Config(patch_size=16))
        choice = choose_methods([entry])
        attach(Backbone(model), choice)
    freeze(model, choice, Config())
    counts = count_parameters(model, GROUPS)
    return counts["trainable"] - counts["groups"]["head"]["trainable"]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("linear", 0),
        ("full", pytest.approx(85.8e6, abs=5e4)),
        ("bitfit", pytest.approx(0.10e6, abs=5e3)),
        ("ssf", pytest.approx(0.21e6, abs=5e3)),
        ("adapter:7", 18_444 * 7 + 9_216),
        ("adaptformer:7", 18_444 * 7 + 9_216),
        ("lora:7", 36_864 * 7),
        ("lora:1,2,3,0,0,0,0,0,0,0,0,6", 36_864),
        ("prefix:7", 18_432 * 7),
        ("prompt:7", 9_216 * 7),
        ("prompt-shallow:7", 768 * 7),
        ("utuning:7", (18_444 + 18_432 + 9_216) * 7 + 9_216),
    ],
)
def test_parameter_counts_follow_the_formulas(architecture, entry, expected):
    assert trainable_in_base(architecture, entry) == expected


@pytest.mark.parametrize("name", sorted(METHODS.keys() - {"full"}))
def test_default_sizes_stay_under_two_million(name):
    assert trainable_in_base("vit", name) < 2e6


def fresh(folder, entry, attention="sdpa"):
    config = Config(device="cpu", attn_impl=attention)
    return load_model(config, find_source(str(folder)), ["a", "b", "c"], choose_methods([entry])).model.eval()


def pixels_for(folder):
    side = 32 if folder.name == "vit" else 28
    return torch.randn(2, 3, side, side, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("name", METHODS)
def test_which_tuners_start_as_the_identity(bases, architecture, name):
    pixels = pixels_for(bases / architecture)
    expected = AutoModel.from_pretrained(bases / architecture)(pixels).last_hidden_state
    features = fresh(bases / architecture, name).base_model(pixels).last_hidden_state
    assert features.shape == expected.shape  # so no prompt is among the patch tokens
    assert torch.allclose(features, expected, atol=1e-6) == (
        name not in ("prefix", "prompt", "prompt-shallow", "side", "utuning")
    )


@pytest.mark.parametrize("entry", [*METHODS, "lora+ssf+prompt-shallow+utuning+side"])
def test_skipping_unread_tokens_keeps_logits_and_gradients(bases, entry):
    model, reference, pixels = fresh(bases / "vit", entry), fresh(bases / "vit", entry), pixels_for(bases / "vit")
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        theirs.data = ours.data = ours.data + 0.05 * torch.randn_like(ours)  # heads and tuners start at zero
    skip_unread_tokens(Backbone(model))
    seen = []
    model.vit.layers[-1].mlp.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[1]))
    found, expected = (candidate(pixels, labels=torch.tensor([0, 2])) for candidate in (model, reference))
    (found.loss + expected.loss).backward()
    torch.testing.assert_close(found.logits, expected.logits)
    assert_same_gradients(model, reference)
    assert seen == [1]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_prefix_equals_extra_tokens_that_only_give_keys_and_values(bases, attention):
    model, plain = fresh(bases / "vit", "prefix:2", attention), fresh(bases / "vit", "linear").vit.layers[0].attention
    hidden, extra = torch.randn(1, 5, 32), torch.randn(1, 2, 32)
    model.tuners["prefix"]["0"].data = torch.cat([plain.k_proj(extra), plain.v_proj(extra)])
    torch.testing.assert_close(
        model.vit.layers[0].attention(hidden)[0], plain(torch.cat([hidden, extra], dim=1))[0][:, :5]
    )


def train_each(petl, job, bases, folder, cases):
    """Each case in one process, with the model as it was before and after, and on two ranks."""
    models, on_two = {}, []
    for number, case in enumerate(cases):

        def load_and_keep(*arguments, case=case):
            loaded = load_model(*arguments)
            before = {name: value.detach().clone() for name, value in loaded.model.named_parameters()}
            models[case] = before, loaded.model
            return loaded

        flags = [*job, "--load", bases / case[0], "--method", case[1], "--weight-decay", 0, *AUGMENTED]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(trainer, "load_model", load_and_keep)
            petl(flags, "--save", folder / f"one-{number}")
        on_two.append(
            [flags, "--micro-batch-size", 1, *["--recompute"] * (number % 2), "--save", folder / f"two-{number}"]
        )
    petl.on_ranks(2, *on_two)
    return {
        case: (folder / f"one-{number}", folder / f"two-{number}", *models[case]) for number, case in enumerate(cases)
    }


@pytest.fixture(scope="module")
def runs(petl, job, bases, tmp_path_factory):
    return train_each(petl, job, bases, tmp_path_factory.mktemp("runs"), CASES)


@pytest.mark.parametrize("case", CASES, ids="-".join)
class TestEveryMethod:
    def test_trainable_tensors_move_and_frozen_ones_do_not(self, runs, case):
        run, _, before, model = runs[case]
        for name, value in model.named_parameters():
            if not (value.requires_grad and NO_GRADIENT.search(name)):
                assert torch.equal(value, before[name]) != value.requires_grad, name
        trainable = {stored_name(name) for name, value in model.named_parameters() if value.requires_grad}
        saved = {
            key.removeprefix("model/")
            for key in CheckpointReader(run / "checkpoints/step-6").shapes()
            if key.startswith("model/")
        }
        assert tensors(run / "export").keys() == saved == trainable

    def test_two_ranks_match_one(self, runs, case):
        one, two, *_ = runs[case]
        assert_same_training(one, two)
        assert figures(one) == pytest.approx(figures(two), abs=1e-3)

    def test_reloading_and_merging_keep_the_logits(self, petl, runs, bases, photos, case):
        run, _, _, model = runs[case]
        paths = sorted(photos.glob("test/*/*.png"))
        pixels = AutoImageProcessor.from_pretrained(bases / case[0])([*map(Image.open, paths)], return_tensors="pt")
        expected = model.eval()(**pixels).logits
        torch.testing.assert_close(Classifier(run / "export", "cpu").logits(paths), expected)
        if case[1] not in MERGEABLE:
            assert "cannot be merged" in petl.refuses("export", "--load", run, "--merge")
            return
        petl("export", "--load", run, "--merge")
        merged, report = AutoModelForImageClassification.from_pretrained(run / "merged", output_loading_info=True)
        assert not any(report.values()) and merged.config.id2label[2] == "émeu bird"
        torch.testing.assert_close(merged(**pixels).logits, expected, atol=1e-5, rtol=0)
        torch.testing.assert_close(Classifier(run / "merged", "cpu").logits(paths), expected, atol=1e-5, rtol=0)


@pytest.mark.scale
def test_every_method_on_the_other_architecture(petl, job, bases, photos, tmp_path):
    runs, checks = train_each(petl, job, bases, tmp_path, OTHER_CASES), TestEveryMethod()
    for case in OTHER_CASES:
        checks.test_trainable_tensors_move_and_frozen_ones_do_not(runs, case)
        checks.test_two_ranks_match_one(runs, case)
        checks.test_reloading_and_merging_keep_the_logits(petl, runs, bases, photos, case)


def test_resuming_with_augmentation_and_workers_is_exact(petl, job, runs, tmp_path):
    flags = [*job, "--method", "utuning", "--weight-decay", 0, *AUGMENTED, "--num-workers", 2, "--save", tmp_path]
    petl(flags, "--stop-at-step", 2)
    assert "--method was" in petl.refuses(flags, "--method", "utuning:3")
    petl(flags)
    whole = runs["vit", "utuning"][0]
    assert steps(tmp_path) == steps(whole) and not changed_tensors(tmp_path / "export", whole / "export")
    assert [line["step"] for line in read_lines(tmp_path / "metrics.jsonl") if "eval/top1" in line] == [3, 6]


def test_a_linear_probe_reads_its_features_from_the_cache(petl, job, bases, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEBOOK_CACHE", str(tmp_path / "cache"))
    flags = [*job, "--load", bases / "dinov2", "--method", "linear"]
    petl(flags, "--cache-gib", 0, "--save", tmp_path / "plain")
    assert "exceed --cache-gib" in petl(flags, "--cache-gib", 1e-9, "--save", tmp_path / "too small")
    petl.on_ranks(2, [flags, "--save", tmp_path / "fills"])
    assert_same_training(tmp_path / "fills", tmp_path / "plain")
    forward = Dinov2ForImageClassification.forward

    def only_on_a_blank(model, pixels):  # which shows the shape of the features
        assert len(pixels) == 1 and (pixels == pixels[..., :1, :1]).all(), "the backbone ran on the data"
        return forward(model, pixels)

    monkeypatch.setattr(Dinov2ForImageClassification, "forward", only_on_a_blank)
    petl(flags, "--save", tmp_path / "reads")
    assert_same_training(tmp_path / "reads", tmp_path / "plain", tolerance=1e-5)


def test_freeze_cfg_honours_backbone_and_head_together(petl, job, tmp_path):
    (tmp_path / "freeze.yaml").write_text(
        "method: lora\n"
        "freeze_cfg:\n"
        "  freeze_part: {backbone: [''], head: [weight]}\n"
        "  train_part: {backbone: [layers.2.attention.q_proj.lora, vit.layernorm], head: bias}\n"
    )
    printed = petl("--config", tmp_path / "freeze.yaml", job, "--save", tmp_path / "run")
    groups = read_json(tmp_path / "run/parameters.json")["groups"]
    assert {name: counts["trainable"] for name, counts in groups.items()} == {
        "lora": 2 * 8 * 32,
        "head": 3,
        "backbone": 64,
    }
    assert re.search(r"all +579 +[\d,]+ +\d\.\d\d%", printed)
    Classifier(tmp_path / "run", "cpu")  # its frozen tuners and head are in the export too


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--method", "magic"], "not magic"),
        (["--method", "lora", "--size", 1, 2], "2 sizes, but the backbone has 3 blocks"),
        (["--method", "ssf:4"], "has no size"),
        (["--method", "utuning", "prefix"], "prefix twice"),
        (["--freeze-cfg.train-part.head", "nothing"], "matches no parameter"),
    ],
)
def test_bad_choices(petl, job, tmp_path, flags, cause):
    assert cause in petl.refuses(job, flags, "--save", tmp_path)


def test_an_unsupported_architecture(petl, job, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    assert "type bert, for which transformers has no image classifier" in petl.refuses(
        job, "--load", tmp_path, "--save", tmp_path / "run"
    )


def test_a_groups_rate_leaves_the_groups_before_it_alone(petl, job, tmp_path):
    flags = [*job[:4], "--method", "lora", "--train-iters", 2]  # at the method's own rate
    petl(flags, "--part-lr", "backbone=0", "--save", tmp_path)
    tuned = tensors(tmp_path / "export")
    assert not any(value.any() for name, value in tuned.items() if "lora_B" in name)
    petl(flags, "--part-lr", "head=0", "--save", tmp_path / "head")
    assert not torch.equal(tensors(tmp_path / "head/export")["classifier.weight"], tuned["classifier.weight"])
