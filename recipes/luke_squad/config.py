"""This recipe's settings, on top of the common ones."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from tunebook import COMMON, Affects, InputError, RunConfig, UsedBy

SPECIAL_TOKENS = 4  # <s> question </s></s> passage </s>; BERT has one less
LEAST_PASSAGE_TOKENS = 16

TRAINING = UsedBy("train")
ANSWERING = UsedBy("train", "eval", "predict")
READING = UsedBy("train", "eval", "predict", "check")
STORING = UsedBy(*ANSWERING.verbs, "export")


@dataclass(frozen=True)
class Config(RunConfig):
    USUAL_CHECKPOINTS = ("studio-ousia/luke-base", "studio-ousia/luke-large", "FacebookAI/roberta-base")
    MODEL_TYPES = ("luke", "bert", "distilbert", "roberta", "xlm-roberta")
    RESULT_FILES = ("predictions.json", "nbest.json", "null_odds.json")
    SCORES: ClassVar = {"f1": "max", "exact_match": "max"}
    MICRO_BATCH_CAP = 16
    MICRO_BATCH_CAP_ON_CPU = 8  # where attention with dropout keeps its T x T matrices

    data_dir: Annotated[Path | None, UsedBy()] = None  # Questions name no files.
    seed: Annotated[int, UsedBy(*READING.verbs, "export")] = 42
    lr: float = 3e-5
    """The peak learning rate."""
    lr_schedule: Literal["cosine", "linear", "constant"] = "linear"
    """How the learning rate falls after the warm-up."""
    global_batch_size: int = 16
    """Windows per optimizer step, over all ranks."""
    num_workers: int | None = 0
    """Processes per rank that prepare samples ahead of the step. Windows are ready before it, so they need none."""
    weight_decay: float = 0.01
    """AdamW's decay. Norms and biases get none."""
    adam_beta2: Annotated[float, TRAINING, Affects.WEIGHTS] = 0.999
    """AdamW's second beta."""
    adam_eps: Annotated[float, TRAINING, Affects.WEIGHTS] = 1e-8
    """AdamW's epsilon."""
    bias_correction: Annotated[bool, TRAINING, Affects.WEIGHTS] = True
    """Correct the bias of AdamW's moments. The published runs did not."""
    dropout: Annotated[float | None, TRAINING, Affects.WEIGHTS] = None
    """Overrides the model's hidden and attention dropout."""
    train_questions: Annotated[int | None, UsedBy("train", "check"), Affects.WEIGHTS] = None
    """Train on this many questions, chosen by the seed, instead of all."""

    seq_length: Annotated[int, READING, Affects.INPUT, COMMON] = 512
    """Tokens in a window: the question and a stretch of the passage."""
    doc_stride: Annotated[int, READING, Affects.INPUT] = 128
    """How many tokens a window advances, up to half of what it holds of the passage."""
    max_question_length: Annotated[int | None, READING, Affects.INPUT] = None
    """Cut questions to this many tokens (default: none is cut, and one that fills 3/4 of a window is a bad row)."""
    negative: Annotated[bool, UsedBy("train", "check"), Affects.WEIGHTS] = True
    """Also train on the windows of an answerable question that do not hold its answer."""
    negative_ratio: Annotated[float | None, UsedBy("train", "check"), Affects.WEIGHTS] = None
    """In a passage of more than 4 windows, draw this many without an answer for each one with it."""

    plain: Annotated[bool, UsedBy(*READING.verbs, "export"), Affects.INPUT] = False
    """Run RoBERTa in transformers' own question-answering class, as other encoders do, and not as LUKE."""
    language: Annotated[str | None, READING, Affects.ANSWERS, COMMON] = None
    """The data's language, such as de: score as MLQA does, not as SQuAD, and use mLUKE's entity titles in it."""
    entities: Annotated[bool, READING, Affects.INPUT, COMMON] = True
    """Give the model the entities that question and passage mention."""
    mention_candidates: Annotated[Path | None, UsedBy(*READING.verbs, "export")] = None
    """A JSON file of {article title: {mention: entity title}} (default: the model's, or its entities' titles)."""
    entity_vocab: Annotated[Path | None, UsedBy(*READING.verbs, "export")] = None
    """For a RoBERTa warm start: the entities of a new table, which trains."""
    max_entities: Annotated[int, READING, Affects.INPUT] = 128
    """The most entities in a window."""
    freeze_entity_table: Annotated[bool, TRAINING, Affects.WEIGHTS] = True
    """Keep a pretrained entity table as it is."""

    max_answer_length: Annotated[int | None, UsedBy(*READING.verbs, "export"), Affects.ANSWERS, COMMON] = None
    """The most tokens in a predicted answer (default: enough for every training answer)."""
    n_best: Annotated[int, ANSWERING] = 20
    """How many spans nbest.json lists for a question."""
    top_k: Annotated[int | None, ANSWERING] = None
    """Add `top` to each prediction: this many places in the passage, best first, of which no two overlap."""
    squad_version: Annotated[Literal["auto", "1.1", "2.0"], STORING, Affects.ANSWERS] = "auto"
    """With 2.0 the model may give no answer, and with 1.1 it always answers (auto: as it has learned)."""
    no_answer_threshold: Annotated[float, STORING, Affects.ANSWERS] = 0.0
    """Give no answer when that outscores the best span by more than this. Any but 0 implies 2.0."""

    predictions: Annotated[Path | None, UsedBy("eval"), COMMON] = None
    """Score this file of {question id: answer} instead of a model."""
    question: Annotated[str | None, UsedBy("predict", "check"), COMMON] = None
    """One question about --context, instead of --data-path."""
    context: Annotated[str | None, UsedBy("predict", "check"), COMMON] = None
    """The passage that --question is about, or a text file that holds it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_at_least(1, "doc_stride", "max_question_length", "max_answer_length", "n_best")
        self.require_at_least(1, "max_entities", "train_questions", "top_k")
        self.require_at_least(0, "adam_eps", "negative_ratio")
        if not math.isfinite(self.no_answer_threshold):
            raise InputError("--no-answer-threshold must be finite. With --squad-version 1.1 the model always answers")
        for name, value in (("--dropout", self.dropout or 0), ("--adam-beta2", self.adam_beta2)):
            if not 0 <= value < 1:
                raise InputError(f"{name} must be from 0 to below 1, not {value}")
        if self.seq_length < max(1, self.question_limit) + SPECIAL_TOKENS + LEAST_PASSAGE_TOKENS:
            question = f"--max-question-length {self.max_question_length}" if self.max_question_length else "a question"
            raise InputError(f"--seq-length {self.seq_length} leaves no room for the passage beside {question}")
        if self.language is not None and not re.fullmatch("[a-z]{2}", self.language):
            raise InputError(f"--language takes a code of two small letters, such as de or zh; not {self.language}")
        if not self.entities and (self.mention_candidates or self.entity_vocab):
            raise InputError("--no-entities contradicts --mention-candidates and --entity-vocab")

    @property
    def question_limit(self) -> int:
        """The most tokens of a question in a window."""
        least_passage = max(LEAST_PASSAGE_TOKENS, self.seq_length // 4)
        return self.max_question_length or self.seq_length - SPECIAL_TOKENS - least_passage
