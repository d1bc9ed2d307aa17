"""An export's README.md: its base, data, settings and scores, around the recipe's lines for using it.

The last line holds a digest of the rest. A README.md that does not match it is the user's, and is never touched.
Users' text is always escaped to one line and never starts one, so it cannot end a code block or pose as a marker.
"""

import json
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from tunebook.console import CONTROLS
from tunebook.core.errors import log
from tunebook.core.files import digest, json_line, read_json, read_versioned, write_text
from tunebook.core.model_files import ARGS_FILE, PEFT_FILES, TUNED_FILES, UNFINISHED
from tunebook.core.tensor_files import TensorFiles
from tunebook.hardware import ranks
from tunebook.results import SCORES_FILE, own_results
from tunebook.settings.common import COPIED_RECIPE, ModelSettings, Settings
from tunebook.settings.marks import Affects
from tunebook.sources.export_record import HUB_ID, short_name
from tunebook.sources.models import Source
from tunebook.sources.remote import is_url
from tunebook.sources.run_files import BASE_KEY, NAMES_KEY, REVISION_KEY, SCORED_KEY, run_around
from tunebook.sources.stored_settings import ROWS_KEY
from tunebook.weights.exported import have_same_weights, is_converted

CARD_FILE = "README.md"
SCORES_START, SCORES_END = "<!-- scores -->", "<!-- end of scores -->"
VLLM_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # what --max-lora-rank takes


class Card:
    """What a recipe needs to know of an export to write its usage lines, and the Markdown for them."""

    def __init__(self, folder: Path, source: Source, config: Settings) -> None:
        self.folder, self.source, self.config = folder, source, config
        self.args = read_versioned(folder / ARGS_FILE)
        self.is_whole = (folder / "config.json").is_file()
        descriptions = [folder / files[0] for files in (PEFT_FILES, TUNED_FILES) if (folder / files[0]).is_file()]
        self.tuning: dict[str, Any] = {} if self.is_whole else read_json(descriptions[0])

        recorded = (self.tuning or source.tuning or {}).get(BASE_KEY) or self.args.get("loaded")
        self.base = str(recorded or self.setting("load"))
        self.hub_id = self.base if recorded and HUB_ID.fullmatch(self.base) else None
        self.revision = (self.tuning or source.tuning or {}).get(REVISION_KEY) or self.args.get("loaded_revision")

    def setting(self, name: str) -> Any:
        """The run's value, whatever the export command was given. A run that lacks the setting had its default.

        Of a path, it is the file's name.
        """
        [default, *_] = self.args.get(NAMES_KEY, {}).get(name) or [getattr(type(self.config), name, None)]
        return self.args["settings"].get(name, default)

    @property
    def recipe(self) -> str:
        """The word after `tunebook`: the recipe that is writing this card, or a path to fill in for a copy."""
        name = self.config.recipe_name() if isinstance(self.config, ModelSettings) else ""
        return f"path/to/{name.removeprefix(COPIED_RECIPE)}" if name.startswith(COPIED_RECIPE) else name

    def loading(self, **settings: Any) -> str:
        """The line of Python that loads this folder as `model`."""
        settings = ({"recipe": self.recipe} if "/" in self.recipe else {}) | settings
        return f'model = tunebook.load("."{"".join(f", {name}={value!r}" for name, value in settings.items())})'

    def choices(self, name: str) -> list[Any] | None:
        """If the training rows had several values of this setting, those that are recorded. A request must give one."""
        return self.args.get(ROWS_KEY, {}).get(name)

    @property
    def is_plain_adapter(self) -> bool:
        """Whether this is a peft adapter for which other libraries find the base, and in it the right processor."""
        needs_tunebook = self.source.without_adapters().overlays or is_url(self.base) or self.args.get("own_processor")
        return "peft_type" in self.tuning and not (needs_tunebook or self.revision)

    def vllm_adapter(self, layers: str) -> list[str] | None:
        """The words after `vllm serve` for this adapter, if all of it is LoRA on modules that match `layers`."""
        if not self.is_plain_adapter:
            return None
        names = TensorFiles([self.folder / PEFT_FILES[1]]).tensors
        modules = {re.sub(r"\.lora_[AB]\.weight$", "", name) for name in names}
        # peft stores a layer's fused experts as `experts.base_layer` and `experts`. vLLM takes both or neither.
        outer = {name for name in modules if name.endswith(".experts")}
        inner = {f"{name}.base_layer" for name in outer}
        largest = max([self.tuning["r"], *(self.tuning.get("rank_pattern") or {}).values()])
        rank = next((rank for rank in VLLM_RANKS if rank >= largest), None)
        if not (rank and inner <= modules and all(re.fullmatch(layers, name) for name in modules - outer - inner)):
            return None
        module = {"name": "tuned", "path": "."} | ({"is_3d_lora_weight": True} if outer else {})
        flags = ["--enable-lora", "--max-lora-rank", str(rank), *["--enable-mixed-moe-lora-format"] * bool(outer)]
        return [self.hub_id or "path/to/base", *flags, "--lora-modules", json.dumps(module)]

    @staticmethod
    def python(*lines: str) -> str:
        """A code block. Put users' text into it with `!r`."""
        return "\n".join(["```python", *(line.strip("\n") for line in lines), "```"])

    @staticmethod
    def shell(*commands: Sequence[str | Mapping[str, Any]]) -> str:
        """A code block with each command's words quoted. A mapping becomes JSON."""
        lines = [shlex.join(word if isinstance(word, str) else _json(word) for word in words) for words in commands]
        return "\n".join(["```bash", *lines, "```"])

    @staticmethod
    def code(text: str) -> str:
        """Any text, as inline code."""
        shown = _json(text)[1:-1]
        ticks = "`" * (1 + max(map(len, re.findall("`+", shown)), default=0))
        return f"{ticks} {shown} {ticks}" if "`" in shown else f"`{shown}`"


def save_card(
    folder: Path,
    source: Source,
    config: Settings,
    *,
    task: str,
    usage: Callable[[Card], Sequence[str]],
    settings: Sequence[str] = (),
) -> None:
    """After an export, writes its card without scores. Only rank 0 does anything.

    `task` is the hub's `pipeline_tag`, `usage` gives paragraphs of Markdown, and `settings` names any more to show.
    """
    if not ranks.is_main():
        return
    path = folder / CARD_FILE
    if (path.exists() or path.is_symlink()) and _own_text(folder) is None:
        log.warning("%s was written or edited by hand, and stays as it is. It may describe earlier weights", path)
        return
    card = Card(folder, source, config)
    is_merged = card.is_whole and bool(source.tuning or card.setting("lora_rank"))
    paragraphs = [
        _front_matter(card, task),
        *_introduction(card, is_merged),
        "## Scores",
        f"{SCORES_START}\n\nNo scores are recorded for these weights.\n\n{SCORES_END}",
        "## Use",
        "Run these lines in this folder.",
        *usage(card),
        *_settings(card, [*config.affecting(Affects.WEIGHTS | Affects.INHERITED | Affects.SCORES), *settings]),
    ]
    _write(folder, "\n\n".join(paragraphs) + "\n\n")


def add_scores(folder: Path, scores: Mapping[str, Any], intervals: Mapping[str, Sequence[float]]) -> None:
    """Puts the scores of the export in `folder` into its card. Does nothing if it has no card of ours."""
    if (text := _own_text(folder)) is None or not scores:
        return
    lines = text.split("\n")
    args = read_versioned(folder / ARGS_FILE)
    settings, data = args["settings"], _data_names(args, "eval_data_path") or "held-out data"
    in_4_bits = ", with the base model in 4 bits" * (settings.get("quantize", "none") != "none")
    note = f"Measured with these weights on {data}{in_4_bits}. Rates are in percent."
    if trained := scores.get("trained_on"):
        note += f" **The model was trained on {trained} of these samples, so new ones will score worse.**"
    if any(name.startswith("unseen/") for name in scores):
        note += " The scores under `unseen/` are of the samples that share no image or passage with the training data."
    if best := settings.get("export_best"):
        note += f" This step was chosen for its {Card.code(best)} on the same samples, so new ones may score worse."
    lines[lines.index(SCORES_START) + 1 : lines.index(SCORES_END)] = [
        "",
        *_score_table(scores, intervals),
        "",
        note,
        "",
    ]
    _write(folder, "\n".join(lines))


def add_run_scores(folder: Path, source: Source, config: ModelSettings) -> None:
    """For the `export` verb: adds the scores of the source's run, if they are those of the weights in `folder`."""
    run = source.run_folder and run_around(source.run_folder)
    if (
        not (run and (run / "export" / ARGS_FILE).is_file() and SCORES_FILE in own_results(run))
        or config.allow_other_base
    ):
        return
    args, scored, exported = (read_versioned(each / ARGS_FILE) for each in (run, run / "export", folder))
    are_same = all(scored.get(key) == exported.get(key) for key in ("identity", "exported_step", "eval_set"))
    inherited = config.affecting(Affects.INHERITED)
    are_same &= all(scored["settings"].get(name) == exported["settings"].get(name) for name in inherited)
    if not are_same or UNFINISHED in scored or not _was_evaluated(run, exported.get("exported_step")):
        return
    # Earlier versions scored the weights in memory.
    was_scored = not is_converted(run / "export") if args.get(SCORED_KEY) is None else args[SCORED_KEY]
    if was_scored and have_same_weights(run / "export", folder):
        scores = read_json(run / SCORES_FILE)
        add_scores(folder, scores, scores.get("intervals", {}))


def _was_evaluated(run: Path, step: int | None) -> bool:
    """Early runs left an earlier step's eval.json in place when they exported without evaluating."""
    with suppress(OSError, ValueError), (run / "metrics.jsonl").open("rb") as lines:
        return any(json.loads(line)["step"] == step for line in lines if b'"eval/' in line)
    return False


def remove_card(folder: Path) -> None:
    """Before the weights beside it change."""
    if _own_text(folder) is not None:
        (folder / CARD_FILE).unlink()


def _seal(text: str) -> str:
    return f"<!-- tunebook rewrites this card until someone edits it: {digest(text)} -->\n"


def _write(folder: Path, text: str) -> None:
    write_text(folder / CARD_FILE, text + _seal(text))


def _own_text(folder: Path) -> str | None:
    """The card without its last line, if it is still as we wrote it."""
    path = folder / CARD_FILE
    with suppress(OSError, UnicodeError):
        if path.is_file() and not path.is_symlink():
            content = path.read_bytes().decode()
            text = content[: content.rfind("\n", 0, -1) + 1]
            return text if content == text + _seal(text) else None
    return None


def _front_matter(card: Card, task: str) -> str:
    relation = "finetune" if card.is_whole else "adapter"
    fields = {"base_model": card.hub_id, "base_model_relation": relation} if card.hub_id else {}
    library = "transformers" if card.is_whole else "peft" if "peft_type" in card.tuning else "tunebook"
    described = {**fields, "library_name": library, "pipeline_tag": task, "tags": ["tunebook"]}
    return f"---\n{yaml.safe_dump(described, sort_keys=False)}---"


def _introduction(card: Card, is_merged: bool) -> list[str]:
    base, args = card.code(card.hub_id or short_name(card.base)), card.args
    form = "the whole model" if card.is_whole else "the tuned weights alone, which need the base model"
    facts = {
        "Base model": base if card.hub_id else f"{base} (not on the Hugging Face Hub)",
        "Its revision": card.revision and card.code(card.revision),
        "This folder": form + ", with the tuned weights merged in" * is_merged,
        "Training data": _data_names(args, "data_path") or "not recorded",
        "Reward": (reward := args.get("identity", {}).get("--reward")) and card.code(str(reward)),
        "The mean of": _data_names(args, "average"),
        "Weights of step": args.get("exported_step"),
        "Trained with": ", ".join(f"{name} {version}" for name, version in args.get("versions", {}).items()),
    }
    title = f"# Fine-tuned from {base}" if "identity" in args else f"# Exported from {base}"
    return [title, "\n".join(f"- **{name}:** {value}" for name, value in facts.items() if value)]


def _settings(card: Card, names: Sequence[str]) -> list[str]:
    recorded = card.args["settings"]
    shown = [name for name in dict.fromkeys(names) if recorded.get(name) not in (None, [])]
    if not shown:
        return []
    block = "\n".join(["```yaml", *(f"{name}: {_json(recorded[name])}" for name in shown), "```"])
    changed = " These are the latest: its `changes` say which were different earlier." * bool(card.args.get("changes"))
    return ["## Settings", block, f"`args.json` has the run's other settings, apart from its paths.{changed}"]


def _score_table(scores: Mapping[str, Any], intervals: Mapping[str, Sequence[float]]) -> list[str]:
    def number(value: float) -> str:
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    rows = [["Score", "Value", "95% interval"], ["---", "---:", "---:"]]
    for name, value in scores.items():
        if isinstance(value, int | float):
            interval = " to ".join(map(number, intervals.get(name, ())))
            rows.append([Card.code(name).replace("|", "\\|"), number(value), interval])
    return [f"| {' | '.join(row if intervals else row[:2])} |" for row in rows]


def _data_names(args: Mapping[str, Any], name: str) -> str:
    return ", ".join(map(Card.code, args.get(NAMES_KEY, {}).get(name, ())))


def _json(value: Any) -> str:
    text = json_line(value).removesuffix("\n")
    return CONTROLS.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
