"""The config and the processor of a checkpoint in either layout."""

from pathlib import Path
from typing import Any

from transformers import DeepseekOcr2Config, DeepseekOcr2Processor

from tunebook import InputError, read_json
from tunebook.sources import Source, read_config
from tunebook.weights import TensorFiles

from ..config import Config
from . import published


def is_published(folder: Path) -> bool:
    return read_config(folder, *Config.MODEL_TYPES)["model_type"] == published.MODEL_TYPE


def load_config(folder: Path, image_token_id: int = published.IMAGE_TOKEN_ID) -> DeepseekOcr2Config:
    """A published config leaves the image token to the tokenizer."""
    if not is_published(folder):
        return DeepseekOcr2Config.from_dict(read_json(folder / "config.json"))
    tensors = TensorFiles.of_model(folder).tensors if any(folder.glob("*.safetensors")) else {}
    shapes = {name: info.shape for name, info in tensors.items()}
    try:
        return published.translate_config(read_json(folder / "config.json"), shapes, image_token_id)
    except KeyError as error:
        raise InputError(f"{folder / 'config.json'} is not DeepSeek-OCR-2's: it lacks {error}") from None


def load_processor(config: Config, source: Source) -> Any:
    model_config, folder = load_config(source.folder), source.processor_folder(config)
    described = read_json(folder / "processor_config.json") if (folder / "processor_config.json").is_file() else {}
    if "image_processor" in described or (folder / "preprocessor_config.json").is_file():
        processor = DeepseekOcr2Processor.from_pretrained(folder, trust_remote_code=False)
    else:
        view_size = model_config.vision_config.sam_config.image_size
        processor = published.build_processor(published.load_tokenizer(folder), view_size)

    tokenizer = processor.tokenizer
    image_token_id = tokenizer.backend_tokenizer.token_to_id(published.IMAGE_TOKEN)
    agrees = is_published(source.folder) or image_token_id == model_config.image_token_id
    if None in (image_token_id, tokenizer.bos_token_id, tokenizer.eos_token_id) or not agrees:
        raise InputError(f"the tokenizer in {folder} lacks this model's image, start or end token")
    source.check_vocabulary(tokenizer.get_vocab(), model_config.text_config.vocab_size)
    return processor
