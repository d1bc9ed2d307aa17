"""Whether a model may give no answer. That belongs to the model, and never depends on what it is asked."""

from dataclasses import replace
from statistics import fmean

from tunebook import InputError, log
from tunebook.sources import Source

from ..config import Config
from ..scores.decode import null_odds
from .answering import read_windows, windows_in_memory
from .loading import Loaded
from .pretrained import Pretrained

# A passage, a question that it answers, and one that it only seems to.
TRIALS = (
    ("The bridge opened in 1932 and carries a railway.", "When did the bridge open?", "When did the tunnel close?"),
    ("Maria Lind founded the school. It has 400 pupils.", "Who founded the school?", "Who founded the hospital?"),
    ("The farm grows barley, which is sold in Leeds.", "Where is the barley sold?", "Where is the wool sold?"),
    ("The army had 3,000 horses when it crossed the river.", "How many horses had the army?", "How many ships sank?"),
    ("The novel was written by Tom Reed in Paris.", "Who wrote the novel?", "Who translated the poem?"),
    ("The lake is 40 metres deep, and freezes in winter.", "How deep is the lake?", "How high is the mountain?"),
    ("The mill closed because cotton had become scarce.", "Why did the mill close?", "Why did the mine reopen?"),
    ("The museum bought the painting for $2 million.", "What did the painting cost?", "What did the statue cost?"),
)


def with_abstention(config: Config, source: Source, pretrained: Pretrained, loaded: Loaded) -> Config:
    """With `squad_version` 2.0 if the model may abstain. Every rank must call this."""
    if config.squad_version != "auto":
        return config
    recorded = source.trained_with("squad_version")  # A run leaves it at auto if it has learned only to answer.
    if config.no_answer_threshold or recorded == "2.0":
        return replace(config, squad_version="2.0")
    if recorded or not loaded.has_head:
        return config
    if _has_learned_to_abstain(loaded, pretrained, config):
        log.info(
            "%s abstains on trial questions, so it may give no answer. --squad-version 1.1 forbids it", source.name
        )
        return replace(config, squad_version="2.0")
    log.info("%s does not abstain on trial questions, so it always answers. --squad-version 2.0 lets it", source.name)
    return config


def refuse_unused_threshold(config: Config, source: Source) -> None:
    if config.squad_version == "1.1" and config.no_answer_threshold not in (
        0,
        source.trained_with("no_answer_threshold"),
    ):
        raise InputError("--no-answer-threshold has no effect on a model that always answers. Add --squad-version 2.0")


def _has_learned_to_abstain(loaded: Loaded, pretrained: Pretrained, config: Config) -> bool:
    """No checkpoint records it. Such a model abstains on most of the unanswerable questions, and on few others."""
    plain = Config(device=config.device, entities=False, seq_length=min(512, pretrained.longest_window))
    rows = [{"question": question, "context": context} for context, *questions in TRIALS for question in questions]
    results = read_windows(loaded, windows_in_memory(rows, pretrained, None, plain), plain)
    abstains = [null_odds(windows) > 0 for windows in results]
    return fmean(abstains[1::2]) - fmean(abstains[::2]) >= 0.5
