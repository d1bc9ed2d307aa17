"""The engine for large vision-language models: conversations, packing, the loss, experts, sharding and decoding.

A recipe names its model's `Parts`, `prepare` loads it, and `token_log_probabilities` scores samples with it.
"""

from tunebook.core.vlm import npu_operators
from tunebook.core.vlm.answers import answers_as_they_come, generate_and_score
from tunebook.core.vlm.building import build_without_weights
from tunebook.core.vlm.conversations import (
    CONVERSATION_COLUMNS,
    Conversation,
    View,
    is_conversation,
    parse_conversation,
    read_conversation,
    take_rejected,
)
from tunebook.core.vlm.decoding import Generated, generate
from tunebook.core.vlm.loading import prepare
from tunebook.core.vlm.loss import next_token_loss, token_log_probabilities
from tunebook.core.vlm.mining import Miner, Output, mine_pairs
from tunebook.core.vlm.npu_fusion import Fusable
from tunebook.core.vlm.packing import enable_segment_attention
from tunebook.core.vlm.parts import Loaded, Parts
from tunebook.core.vlm.planning.verb import plan_run
from tunebook.core.vlm.preference import Preference
from tunebook.core.vlm.routing import Routing
from tunebook.core.vlm.samples import STAND_IN, TextSample, both_answers, join_media, paired, with_stand_in
from tunebook.core.vlm.serving import edit_json, template_text, write_chat_template, write_greedy_decoding
from tunebook.core.vlm.tokens import TextEncoder, byte_tokenizer
from tunebook.core.vlm.vision_cache import cache_vision, cached_pictures

__all__ = [
    "npu_operators", "Conversation", "is_conversation", "parse_conversation", "generate", "Routing",
    "build_without_weights", "prepare", "next_token_loss", "token_log_probabilities", "Fusable", "Loaded", "Parts",
    "plan_run", "STAND_IN", "TextSample", "join_media", "with_stand_in", "TextEncoder", "byte_tokenizer",
    "cache_vision", "cached_pictures", "generate_and_score", "Generated", "enable_segment_attention",
    "read_conversation", "View", "CONVERSATION_COLUMNS", "answers_as_they_come", "take_rejected", "paired",
    "both_answers", "Preference", "mine_pairs", "Miner", "Output", "edit_json", "template_text", "write_chat_template",
    "write_greedy_decoding",
]  # fmt: skip
