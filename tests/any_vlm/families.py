"""Tiny models of several families, each with its own processor, and a template in the manner of the published one."""

from dataclasses import dataclass

import torch
import transformers as hf
from PIL import Image
from tokenizers import processors

from tunebook.model import draw_tiny_weights
from tunebook.recipes.any_vlm.data import write_tiny
from tunebook.recipes.glm4v_moe.model import tiny as glm
from tunebook.vlm import byte_tokenizer

TEXT = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 4}
TEXT |= {"num_key_value_heads": 2}
VIT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 2}
VIT |= {"image_size": 32, "patch_size": 8}
BLOCKS = {"depth": 3, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 64}


def template(turn, image, asking, start=""):
    """PARTS in `turn` stands for its content."""
    parts = "{% for part in m.content %}{{ part.text if part.type == 'text' else '" + image + "' }}{% endfor %}"
    turns = "{% for m in messages %}" + turn.replace("PARTS", parts) + "{% endfor %}"
    return start + turns + "{% if add_generation_prompt %}" + asking + "{% endif %}"


def rope(*sections, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [*sections], **more}}


def qwen(config_type, processor_type, patch, text, vision):
    names = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
    names |= {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}
    backend = byte_tokenizer(["<|endoftext|>", "<|im_start|>", "<|im_end|>", *names.values()])
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|endoftext|>")
    limits = {"shortest_edge": 4 * patch**2, "longest_edge": 64 * patch**2}
    processor = processor_type(
        image_processor=hf.Qwen2VLImageProcessor(size=limits, patch_size=patch),
        video_processor=hf.Qwen2VLVideoProcessor(),
        tokenizer=tokenizer,
        chat_template=template(
            "<|im_start|>{{ m.role }}\nPARTS<|im_end|>{{ '\n' }}",
            "<|vision_start|><|image_pad|><|vision_end|>",
            "<|im_start|>assistant{{ '\n' }}",
        ),
    )
    ids = {f"{name}_token_id": tokenizer.convert_tokens_to_ids(token) for name, token in names.items()}
    text = TEXT | text | {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 2}
    return config_type(text_config=text, vision_config=BLOCKS | vision, **ids), processor


def qwen2_5_vl():
    vision = {"fullatt_block_indexes": [1], "window_size": 56}
    return qwen(hf.Qwen2_5_VLConfig, hf.Qwen2_5_VLProcessor, 14, rope(2, 3, 3), vision)


def qwen3_vl():
    vision = {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16}
    return qwen(hf.Qwen3VLConfig, hf.Qwen3VLProcessor, 16, {"head_dim": 16} | rope(4, 2, 2), vision)


def qwen3_vl_moe():
    text = {"head_dim": 16, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16} | rope(4, 2, 2)
    vision = {"deepstack_visual_indexes": [1], "num_position_embeddings": 16}
    return qwen(hf.Qwen3VLMoeConfig, hf.Qwen3VLProcessor, 16, text, vision)


def glm_ocr():
    processor = glm.tiny_processor()
    like = glm.tiny_config(processor).to_dict()
    text = (
        TEXT
        | rope(2, 3, 3)
        | {name: like["text_config"][name] for name in ("vocab_size", "pad_token_id", "eos_token_id")}
    )
    ids = {name: value for name, value in like.items() if name.endswith("_token_id")}
    return hf.GlmOcrConfig(text_config=text, vision_config=BLOCKS, **ids), processor


def gemma3():
    marks = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    backend = byte_tokenizer(["<pad>", "<eos>", "<bos>", "<start_of_turn>", "<end_of_turn>", *marks.values()])
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>", bos_token="<bos>", extra_special_tokens=marks
    )
    turn = "<start_of_turn>{{ 'model' if m.role == 'assistant' else m.role }}\nPARTS<end_of_turn>{{ '\n' }}"
    written = template(turn, marks["boi_token"], "<start_of_turn>model{{ '\n' }}", start="{{ bos_token }}")
    pixels = hf.Gemma3ImageProcessor(size={"height": 32, "width": 32})
    text = TEXT | {"vocab_size": len(tokenizer), "head_dim": 16, "sliding_window": 24, "eos_token_id": [1, 4]}
    text |= {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
    ids = {f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in marks.items()}
    config = hf.Gemma3Config(
        text_config=text, vision_config=VIT | {"vision_use_head": False}, mm_tokens_per_image=4, **ids
    )
    return config, hf.Gemma3Processor(pixels, tokenizer, chat_template=written, image_seq_length=4)


def llava():
    """Its tokenizer adds the start token, and its template has no stop token."""
    backend = byte_tokenizer(["<pad>", "<s>", "</s>", "<image>"])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )
    processor = hf.LlavaProcessor(
        hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32}),
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=template("{{ m.role | upper }}: PARTS ", "<image>\n", "ASSISTANT:"),
    )
    text, vision = (
        TEXT | {"vocab_size": len(tokenizer), "model_type": "llama"},
        VIT | {"model_type": "clip_vision_model"},
    )
    return hf.LlavaConfig(text_config=text, vision_config=vision, image_token_index=3), processor


@dataclass(frozen=True)
class Family:
    """How an answer looks in its tokens, written down here and not derived."""

    describe: object
    stop: str
    closes_turns: bool = True
    before_answer: str = ""


FAMILIES = {
    "idefics3": Family(None, "<end_of_utterance>"),
    "qwen2_5_vl": Family(qwen2_5_vl, "<|im_end|>"),
    "qwen3_vl": Family(qwen3_vl, "<|im_end|>"),
    "qwen3_vl_moe": Family(qwen3_vl_moe, "<|im_end|>"),
    "glm_ocr": Family(glm_ocr, "<|user|>"),
    "gemma3": Family(gemma3, "<end_of_turn>"),
    "llava": Family(llava, "</s>", closes_turns=False, before_answer=" "),
}


def write_family(name, folder):
    if not FAMILIES[name].describe:
        write_tiny(folder)
        return folder
    config, processor = FAMILIES[name].describe()
    draw_tiny_weights(model := hf.AutoModelForImageTextToText.from_config(config))
    if name == "gemma3":  # It scales its embeddings up, and tied to the head they would only repeat the last token.
        model.get_input_embeddings().weight.data /= 32
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def load(folder):
    return hf.AutoModelForImageTextToText.from_pretrained(folder).float().eval(), hf.AutoProcessor.from_pretrained(
        folder
    )


def asked(processor, row, folder):
    """The stock inputs for the row's last question."""
    images = iter(Image.open(folder / name).convert("RGB") for name in row.get("images", ()))

    def parts(text):
        found = [*({"type": "image", "image": next(images)} for _ in range(text.count("<image>")))]
        return [*found, {"type": "text", "text": text.replace("<image>", "")}]

    messages = [message | {"content": parts(message["content"])} for message in row["messages"][:-1]]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return processor.apply_chat_template(messages, **options)


def labelled(family, processor, row, folder):
    """The stock inputs, with labels for all of the row's answers."""
    inputs = dict(asked(processor, row, folder))

    def tokens(text):
        return processor.tokenizer.encode(text, add_special_tokens=False)

    *earlier, last = (family.before_answer + each["content"] for each in row["messages"] if each["role"] == "assistant")
    ids, ending = inputs["input_ids"][0].tolist(), tokens(last + family.stop)
    labels = [-100] * len(ids) + ending
    for target in (tokens(answer + family.stop * family.closes_turns) for answer in earlier):
        [start] = [place for place in range(len(ids)) if ids[place : place + len(target)] == target]
        labels[start : start + len(target)] = target
    for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
        inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(ending)))
    return inputs | {
        "input_ids": torch.tensor([ids + ending]),
        "attention_mask": None,
        "labels": torch.tensor([labels]),
    }


def summed_loss(family, model, processor, row, folder):
    """By the model's own loss; and the number of targets."""
    inputs = labelled(family, processor, row, folder)
    count = int((inputs["labels"] != -100).sum())
    vars(model.model).update({"rope_deltas": None} if hasattr(model.model, "rope_deltas") else {})
    return model(**inputs).loss * count, count


def answer(model, processor, row, folder, **options):
    inputs = asked(processor, row, folder)
    written = model.generate(**inputs, do_sample=False, use_cache=True, **options)[
        0, inputs["input_ids"].shape[1] :
    ].tolist()
    stops = torch.tensor(model.generation_config.eos_token_id).flatten().tolist()
    return (
        processor.tokenizer.decode([token for token in written if token not in stops]).rpartition("</think>")[2].strip()
    )
