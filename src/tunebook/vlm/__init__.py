"""The engine for large vision-language models: conversations, packing, the loss, experts, sharding and decoding.

A recipe names its model's `Parts`, `prepare` loads it, and `token_log_probabilities` scores samples with it.
"""

from tunebook.conversations.forms import CONVERSATION_COLUMNS, is_conversation
from tunebook.conversations.options import View
from tunebook.conversations.reading import Conversation, parse_conversation, read_conversation
from tunebook.conversations.rejected import take_rejected
from tunebook.vlm.building.meta_model import build_without_weights
from tunebook.vlm.building.parts import Parts
from tunebook.vlm.generation.answers import generate_and_score, loss_measure, with_losses
from tunebook.vlm.generation.decoding import generate
from tunebook.vlm.generation.dialogue import Dialogue
from tunebook.vlm.generation.grammar import grammar_for
from tunebook.vlm.generation.mining import Miner, Output, mine_pairs
from tunebook.vlm.generation.rows import Generated
from tunebook.vlm.generation.serving import (
    default_system,
    edit_json,
    keep_markup,
    template_text,
    with_defaults,
    without_defaults,
    write_chat_template,
    write_greedy_decoding,
)
from tunebook.vlm.generation.stream import answers_as_they_come, generate_rows
from tunebook.vlm.inputs.lengths import note_text, require_fit, with_room_for_answers
from tunebook.vlm.inputs.samples import STAND_IN, TextSample, both_answers, join_media, paired, with_stand_in
from tunebook.vlm.inputs.tokens import TextEncoder, byte_tokenizer
from tunebook.vlm.kernels import npu_operators
from tunebook.vlm.kernels.npu_fusion import Fusable
from tunebook.vlm.kernels.packing import enable_segment_attention
from tunebook.vlm.loaded import Loaded
from tunebook.vlm.loading import prepare
from tunebook.vlm.objectives.loss import next_token_loss, token_log_probabilities
from tunebook.vlm.objectives.preference import Preference
from tunebook.vlm.objectives.routing import Routing
from tunebook.vlm.pages.check import check_pages
from tunebook.vlm.pages.from_python import answer_rows, read_documents
from tunebook.vlm.pages.predict import predict_pages, review_pages
from tunebook.vlm.pages.reading import PageReader
from tunebook.vlm.pages.rows import Page, PageFormat, Rejected, take_page_columns
from tunebook.vlm.pages.scores import evaluate_pages
from tunebook.vlm.planning.verb import plan_run
from tunebook.vlm.reinforcement.policy import Policy
from tunebook.vlm.remote.requests import chat_request, messages_asked
from tunebook.vlm.remote.served import Served
from tunebook.vlm.stock.anatomy import find_anatomy
from tunebook.vlm.stock.dataset import Exchanges, check_exchange
from tunebook.vlm.stock.model import StockModel
from tunebook.vlm.stock.rows import Exchange, exchange_pair, read_exchange
from tunebook.vlm.stock.serving import stock_usage, write_stock_settings
from tunebook.vlm.vision_cache import cache_vision, cached_pictures

__all__ = [
    "npu_operators", "Conversation", "is_conversation", "parse_conversation", "generate", "Routing",
    "build_without_weights", "prepare", "next_token_loss", "token_log_probabilities", "Fusable", "Loaded", "Parts",
    "plan_run", "STAND_IN", "TextSample", "join_media", "with_stand_in", "TextEncoder", "byte_tokenizer",
    "cache_vision", "cached_pictures", "generate_and_score", "Generated", "enable_segment_attention",
    "read_conversation", "View", "CONVERSATION_COLUMNS", "answers_as_they_come", "take_rejected", "paired",
    "both_answers", "Preference", "mine_pairs", "Miner", "Output", "edit_json", "template_text", "write_chat_template",
    "write_greedy_decoding", "note_text", "require_fit", "with_room_for_answers", "default_system", "keep_markup",
    "with_defaults", "without_defaults", "check_pages", "answer_rows", "read_documents", "predict_pages", "PageReader",
    "Page", "PageFormat", "Rejected", "take_page_columns", "evaluate_pages", "find_anatomy", "Exchanges",
    "check_exchange", "StockModel", "Exchange", "exchange_pair", "read_exchange", "stock_usage", "write_stock_settings",
    "Dialogue", "loss_measure", "with_losses", "Served", "chat_request", "messages_asked", "Policy",
    "review_pages", "grammar_for", "generate_rows",
]  # fmt: skip
