"""Backbones beyond ViT and DINOv2, and what the model sees."""

import json

import pytest
import timm
import torch
import transformers
from PIL import Image
from transformers import AutoConfig, AutoImageProcessor, AutoModel, AutoModelForImageClassification

import tunebook
from tests.helpers import assert_same_training, read_json, tensors
from tunebook.recipes.vision_petl.classifier import Classifier
from tunebook.recipes.vision_petl.config import Config
from tunebook.recipes.vision_petl.data import Preprocessor
from tunebook.recipes.vision_petl.freeze import freeze
from tunebook.recipes.vision_petl.model.backbone import Backbone
from tunebook.recipes.vision_petl.model.loading import load_model
from tunebook.recipes.vision_petl.model.methods import METHODS, choose_methods
from tunebook.sources import find_source

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
VISION = SIZES | {"image_size": 32, "patch_size": 8}
TOWERS = {"vision_config": VISION, "text_config": SIZES}
SQUARE, CROPPED = {"size": {"height": 32, "width": 32}}, {"size": {"shortest_edge": 40}, "crop_size": 32}
MODELS = {
    "dinov2_with_registers": (VISION, "Bit", CROPPED),
    "dinov3_vit": (VISION | {"num_register_tokens": 4}, "DINOv3ViT", SQUARE),
    "clip": (TOWERS, "CLIP", CROPPED),
    "siglip": (TOWERS, "Siglip", SQUARE),
    "clip_vision_model": (VISION, "CLIP", CROPPED),
    "siglip_vision_model": (VISION, "Siglip", SQUARE),
    "deit": (VISION, "DeiT", {"size": 40, "crop_size": 32}),
    "swin": (
        {
            "image_size": 32,
            "embed_dim": 8,
            "depths": [1, 1],
            "num_heads": [2, 2],
            "window_size": 2,
            "drop_path_rate": 0.0,
        },
        "ViT",
        SQUARE,
    ),
    "resnet": ({"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}, "ConvNext", {"size": 32}),
    "dinov3_convnext": ({"hidden_sizes": [8, 8, 8, 8], "depths": [1, 1, 1, 1]}, "DINOv3ViT", SQUARE),
}
IN_TABLE = [*MODELS][:4]
TIMM = {"timm-resnet": "test_resnet", "timm-vit": "test_vit"}


@pytest.fixture(scope="module")
def backbones(tmp_path_factory):
    folder = tmp_path_factory.mktemp("backbones")
    for kind, (sizes, processor, view) in MODELS.items():
        model = AutoModel.from_config(AutoConfig.for_model(kind, **sizes))
        model.save_pretrained(folder / kind)
        getattr(transformers, f"{processor}ImageProcessor")(**view).save_pretrained(folder / kind)
    for kind, name in TIMM.items():
        model = timm.create_model(name, num_classes=5)
        timm.models._hub.save_for_hf(model, folder / kind, safe_serialization=True)
    return folder


def fresh(folder, entry, **settings):
    config, choice = Config(device="cpu", **settings), choose_methods([entry])
    model = load_model(config, find_source(str(folder)), ["a", "b", "c"], choice).model
    freeze(model, choice, config)
    return model


def head_input(model, pixels):
    seen = []
    with Backbone(model).heads[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        model(pixels)
    return seen[0]


@pytest.mark.parametrize("kind", [*MODELS][:6])
def test_the_head_reads_the_stock_backbones_tokens(backbones, kind):
    pixels, stock = torch.randn(2, 3, 32, 32), AutoModel.from_pretrained(backbones / kind)
    tokens = getattr(stock, "vision_model", stock)(pixels).last_hidden_state
    expected = {
        "dinov2": torch.cat([tokens[:, 0], tokens[:, 5:].mean(1)], dim=1),
        "dinov3": tokens[:, 0],
        "clip": tokens[:, 1:].mean(1),
        "siglip": tokens.mean(1),
    }
    model = fresh(backbones / kind, "adapter+adaptformer+lora+ssf").train()
    torch.testing.assert_close(head_input(model, pixels), expected[kind.partition("_")[0]])


@pytest.mark.parametrize("kind", IN_TABLE)
@pytest.mark.parametrize("method", METHODS)
def test_every_trainable_weight_of_every_method_gets_a_gradient(backbones, kind, method):
    model = fresh(backbones / kind, method).train()
    trainable = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    for weight in trainable.values():
        weight.data += 0.05 * torch.randn_like(weight)
    model(torch.randn(2, 3, 32, 32)).logits.square().sum().backward()
    assert (len(trainable) == 2) == (method == "linear")
    assert not [name for name, weight in trainable.items() if "mask_token" not in name and weight.grad is None]


def test_prompts_leave_dinov3s_patches_their_positions(backbones):
    """A prompt at the input acts as one more register."""
    model, stock = (
        fresh(backbones / "dinov3_vit", "prompt-shallow:2"),
        AutoModel.from_pretrained(backbones / "dinov3_vit"),
    )
    registers = stock.embeddings.register_tokens
    registers.data = torch.cat([registers, model.tuners["prompt-shallow"].tokens[None]], dim=1)
    pixels = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(head_input(model, pixels), stock(pixels).pooler_output)


def as_its_card_says(folder, picture, monkeypatch):
    """Runs the card's last block of Python, and returns its logits."""
    code = (folder / "README.md").read_text().split("```python")[-1].partition("```")[0]
    base = next((read_json(path)["base_model_name_or_path"] for path in folder.glob("adapter_config.json")), "")
    names = {}
    with monkeypatch.context() as patch:
        patch.chdir(folder)
        exec(code.replace("a.png", str(picture)).replace("path/to/base", base), names)
    return torch.as_tensor(names["logits"]).detach()


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        *((kind, "--method lora ssf bitfit --image-size 48 --no-whole-image") for kind in IN_TABLE),
        ("clip_vision_model", "--method lora --whole-image"),
        ("deit", "--method lora --image-size 48 --no-whole-image"),
        ("swin", "--method lora --recompute"),
        ("resnet", "--method full --whole-image --image-size 40"),
        ("dinov3_convnext", "--method bitfit"),
        ("timm-resnet", "--method full --image-size 48 --no-whole-image"),
        ("timm-vit", "--method lora --image-size 48 --whole-image --recompute"),
    ],
)
def test_a_merged_model_gives_the_runs_logits_without_tunebook(
    petl, job, backbones, photos, tmp_path, monkeypatch, kind, flags
):
    printed = petl(job[2:], "--load", backbones / kind, *flags.split(), "--save", tmp_path)
    assert "warning" not in printed.replace("warning: no sample reached", "", "dino" in kind)  # its mask token
    picture = next(photos.glob("test/cat/*"))
    expected = Classifier(tmp_path, "cpu").logits(picture)
    assert expected.std() > 1e-4
    petl("export", "--load", tmp_path, "--merge")
    torch.testing.assert_close(as_its_card_says(tmp_path / "merged", picture, monkeypatch), expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(Classifier(tmp_path / "merged", "cpu").logits(picture), expected, atol=1e-5, rtol=0)
    assert tunebook.load(tmp_path).predict(picture)["confidence"] == pytest.approx(expected.softmax(1).max().item())


@pytest.mark.parametrize("kind", ["resnet", "timm-resnet"])
def test_batch_norm_keeps_its_statistics(petl, job, backbones, tmp_path, kind):
    flags = [*job[2:], "--load", backbones / kind, "--method", "full"]
    petl(flags, "--save", tmp_path / "whole")
    petl(flags, "--micro-batch-size", 1, "--save", tmp_path / "single")
    assert_same_training(tmp_path / "whole", tmp_path / "single", tolerance=1e-3)
    model = fresh(backbones / kind, "full").train()
    before = {name: value.clone() for name, value in model.named_buffers()}
    model(torch.randn(2, 3, 32, 32))
    assert before and all(torch.equal(value, before[name]) for name, value in model.named_buffers())


def test_a_linear_probe_of_a_convolutional_model_uses_the_cache(petl, job, backbones, tmp_path):
    flags = [*job[2:], "--load", backbones / "timm-resnet", "--method", "linear", "--no-augment"]
    assert "caching the features" in petl(flags, "--save", tmp_path / "cached")
    petl(flags, "--cache-gib", 0, "--save", tmp_path / "plain")
    assert_same_training(tmp_path / "cached", tmp_path / "plain")


@pytest.mark.parametrize(
    ("kind", "flags", "cause"),
    [
        ("resnet", "--method lora", "no attention layers"),
        ("swin", "--method prompt", "takes linear, full, bitfit, lora"),
        ("swin", "--method lora:1,2", "one size for all blocks"),
        ("resnet", "--method full --recompute", "cannot --recompute"),
        ("clip", "--image-size 36", "Use 32 or 40"),
        ("timm-vit", "--image-size 36", "cannot run on images of 36 x 36"),
    ],
)
def test_what_a_backbone_cannot_do_is_refused(petl, job, backbones, tmp_path, kind, flags, cause):
    assert cause in petl.refuses(job[2:], "--load", backbones / kind, *flags.split(), "--save", tmp_path)


@pytest.mark.parametrize("kind", ["dinov2_with_registers", "clip", "resnet", "timm-resnet"])
def test_a_defect_at_the_edge_shows_only_in_the_whole_image(backbones, kind):
    good = Image.new("RGB", (1000, 600), "gray")
    bad = good.copy()
    bad.paste("black", (0, 250, 100, 350))
    usual, whole = (
        Preprocessor(Config(whole_image=each), find_source(str(backbones / kind))) for each in (False, True)
    )
    assert torch.equal(usual(good), usual(bad)) and usual(good).shape == whole(good).shape
    torch.testing.assert_close(usual(good, augment=True), usual(good))  # normalised alike
    assert not any(
        torch.equal(whole(good, augment=augment), whole(bad, augment=augment)) for augment in [False, *[True] * 20]
    )


def test_mirroring_and_cropping_are_separate(bases):
    image = Image.new("RGB", (64, 64))
    image.paste("white", (0, 0, 20, 64))

    def views(**settings):
        preprocess = Preprocessor(Config(**settings), find_source(str(bases / "vit")))
        drawn = torch.stack([preprocess(image, augment=True) for _ in range(40)])
        return len(drawn.unique(dim=0)), bool((drawn[:, 0, 0, -1] > 0).any())

    assert views() == (1, False) and views(mirror=True) == (2, True)
    count, is_mirrored = views(whole_image=False)
    assert count > 2 and not is_mirrored


@pytest.mark.parametrize("kind", IN_TABLE)
def test_prompts_start_in_the_direction_of_patch_tokens(backbones, kind):
    model, pixels = fresh(backbones / kind, "prompt:3"), torch.randn(1, 3, 32, 32)
    with torch.no_grad():
        model.tuners["prompt"].start_as_patches(Backbone(model), pixels)
    stock = AutoModel.from_pretrained(backbones / kind)
    patches = getattr(stock, "vision_model", stock)(pixels, output_hidden_states=True).hidden_states[0][0, 1:]
    alike = torch.cosine_similarity(model.tuners["prompt"]["0"][:, None], patches - patches.mean(1, True), dim=2)
    assert alike.amax(dim=1).tolist() == pytest.approx([1] * 3, abs=1e-5)


def test_vit_interpolates_its_positions_as_transformers_does(bases):
    pixels, stock = torch.randn(2, 3, 48, 48), AutoModel.from_pretrained(bases / "vit")
    expected = stock(pixels, interpolate_pos_encoding=True).last_hidden_state[:, 0]
    torch.testing.assert_close(head_input(fresh(bases / "vit", "linear", image_size=48), pixels), expected)


def test_check_draws_what_the_model_gets_and_keeps_a_foreign_file(petl, bases, tmp_path):
    for name in ("a", "b"):
        image = Image.new("RGB", (300, 100), "red")
        image.paste("blue", (60, 0, 240, 100))
        (tmp_path / "set" / name).mkdir(parents=True)
        image.save(tmp_path / "set" / name / "1.png")
    flags = ["check", "--load", bases / "dinov2", "--data-path", tmp_path / "set", "--save", tmp_path]
    for more, colour in ((["--no-whole-image"], (0, 0, 255)), ([], (255, 0, 0))):
        petl(flags, more)
        assert Image.open(tmp_path / "sheet.png").getpixel((245, 100)) == colour  # the second column's left edge
    image.save(tmp_path / "sheet.png")
    assert "did not write" in petl.refuses(flags)


def test_a_head_follows_its_classes_into_another_order(petl, job, bases, photos, tmp_path):
    names = ["dog", "émeu bird", "cat"]
    stock = AutoModelForImageClassification.from_pretrained(bases / "vit", id2label=dict(enumerate(names)))
    stock.save_pretrained(tmp_path / "base")
    AutoImageProcessor.from_pretrained(bases / "vit").save_pretrained(tmp_path / "base")
    flags = [*job[2:4], "--load", tmp_path / "base", "--method", "linear", "--train-iters", 1, "--lr", 1e-9]
    assert "head is kept" in petl(flags, "--save", tmp_path / "kept")
    torch.testing.assert_close(
        tensors(tmp_path / "kept/export")["classifier.weight"], stock.classifier.weight[[2, 0, 1]]
    )
    described = read_json(tmp_path / "base/config.json") | {"id2label": dict(enumerate("xyz"))}
    (tmp_path / "base/config.json").write_text(json.dumps(described))
    assert "head is reset, since it is for 3 other classes: x, y, z" in petl(
        flags, "--no-fit-head", "--save", tmp_path / "reset"
    )
    assert tensors(tmp_path / "reset/export")["classifier.weight"].abs().max() < 1e-6
    assert "head is" not in petl("export", "--load", tmp_path / "reset", "--merge")


@pytest.mark.parametrize(("kind", "size"), [("vit", "2,0,4"), ("dinov3_vit", "2"), ("clip", "2"), ("timm-vit", "2")])
def test_peft_loads_the_adapter(petl, job, bases, backbones, photos, tmp_path, monkeypatch, kind, size):
    base = (bases if kind == "vit" else backbones) / kind
    petl(job[2:], "--load", base, "--method", f"lora:{size}", "--image-size", 48, "--lr", 0.03, "--save", tmp_path)
    petl("export", "--load", tmp_path, "--export-format", "peft")
    picture = next(photos.glob("test/cat/*"))
    expected = Classifier(tmp_path, "cpu").logits(picture)
    torch.testing.assert_close(as_its_card_says(tmp_path / "peft", picture, monkeypatch), expected)


def test_peft_is_not_given_a_part_of_a_model(petl, job, tmp_path):
    petl(job, "--train-part", "vit.layernorm", "--save", tmp_path)
    assert "vit.layernorm.bias" in petl.refuses("export", "--load", tmp_path, "--export-format", "peft")


@pytest.mark.parametrize(
    ("kind", "entry"),
    [
        ("vit", "lora+ssf+adaptformer+prompt+prompt-shallow+side"),
        # `prefix` turns the attention mask off, so the prompts must also go without it.
        *(pytest.param(kind, "prompt+prompt-shallow", marks=pytest.mark.scale) for kind in IN_TABLE),
        *(pytest.param("vit", method, marks=pytest.mark.scale) for method in METHODS),
        *(pytest.param(kind, "lora+ssf+utuning+prompt-shallow+side", marks=pytest.mark.scale) for kind in IN_TABLE),
        *(pytest.param(kind, "full", marks=pytest.mark.scale) for kind in ("swin", "resnet", *TIMM)),
    ],
)
def test_onnx_gives_the_same_logits(petl, job, bases, backbones, photos, tmp_path, monkeypatch, kind, entry):
    base = (bases if kind == "vit" else backbones) / kind
    petl(job[2:], "--load", base, "--method", entry, "--image-size", 48, "--save", tmp_path)
    petl("export", "--load", tmp_path, "--export-format", "onnx")
    picture = next(photos.glob("test/cat/*"))
    # The card resizes with Pillow, which rounds otherwise than torchvision. At the model's own size they are equal.
    Image.open(picture).resize((48, 48)).save(picture := tmp_path / "resized.png")
    expected = Classifier(tmp_path, "cpu").logits(picture)
    torch.testing.assert_close(as_its_card_says(tmp_path / "onnx", picture, monkeypatch), expected, atol=1e-5, rtol=0)


@pytest.mark.scale
@pytest.mark.parametrize(
    ("name", "method", "head_lr"),
    [
        ("facebook/dinov2-with-registers-small", "utuning", 1e-3),
        ("microsoft/resnet-50", "bitfit", 1e-2),
        ("timm/resnet18.a1_in1k", "full", 1e-2),
    ],
)
def test_real_backbones_learn_shapes(petl, tmp_path, name, method, head_lr):
    from tunebook.recipes.vision_petl.verbs.demo import write_data

    write_data(tmp_path / "shapes")
    flags = ["--load", name, "--method", method, "--image-size", 112, "--epochs", 5, "--global-batch-size", 8]
    petl(
        flags,
        "--head-lr",
        head_lr,
        "--no-eval-each-epoch",
        "--data-path",
        tmp_path / "shapes",
        "--save",
        tmp_path / "run",
    )
    assert read_json(tmp_path / "run/eval.json")["top1"] > 95  # With prompts that start at random, DINOv2 gets 74.
