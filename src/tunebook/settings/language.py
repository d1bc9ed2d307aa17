"""The settings of the recipes for large, text-writing models: LoRA, the mesh, lengths and kernels."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar, Literal, Self, get_type_hints

from tunebook.core.errors import InputError
from tunebook.settings.common import EVAL_BATCH_SIZE, InitStrategy, RunConfig, Settings
from tunebook.settings.marks import (
    COMMON,
    FROM_DATA,
    PLANNING,
    READING,
    RUNNING,
    RUNNING_AND_PLAN,
    TRAINING,
    Affects,
    UsedBy,
    flag,
    is_switch,
)
from tunebook.settings.mesh import Mesh

Attention = Literal["auto", "eager", "sdpa", "flash_attn"]


@dataclass(frozen=True)
class LoraSettings(Settings):
    GROUP = "LoRA", PLANNING, Affects.WEIGHTS
    LORA_LR: ClassVar[float] = 1e-4  # the default --lr of a run that trains adapters

    lora_rank: Annotated[int, COMMON] = 0
    """Train LoRA adapters of this rank instead of the decoder's own weights; 0 for none."""
    lora_alpha: Annotated[float | None, TRAINING] = None
    """LoRA's update is scaled by alpha / rank (default: twice the rank)."""
    lora_targets: tuple[str, ...] = ()
    """Any of attention, mlp, experts, tower and projector, or patterns of layer names (default: the first three)."""
    lora_dropout: float | None = None
    """Dropout on the adapters' inputs, except those of routed experts (default: none, or a loaded adapter's)."""
    use_rslora: Annotated[bool, TRAINING] = False
    """Scale LoRA's update by alpha / sqrt(rank) instead."""
    quantize: Annotated[Literal["none", "nf4"], RUNNING_AND_PLAN, Affects.WEIGHTS | Affects.OUTPUTS, COMMON] = "none"
    """Hold the decoder's frozen experts and linear layers in 4 bits. Needs the extra `quantize`."""
    merge: Annotated[bool, UsedBy("train", "export", "plan"), Affects.JOB, COMMON] = False
    """Fold the adapters into the base model's weights when exporting."""
    average: Annotated[tuple[str, ...], UsedBy("export"), Affects.JOB, COMMON] = field(default=(), kw_only=True)
    """Export the mean of these runs or checkpoints to --save. Of adapters it is the mean of their updates."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_at_least(0, "lora_rank", "lora_alpha")
        if not 0 <= (self.lora_dropout or 0) < 1:
            raise InputError(f"--lora-dropout must be from 0 to below 1, not {self.lora_dropout}")


@dataclass(frozen=True)
class MeshSettings(Settings):
    GROUP = "many devices", RUNNING_AND_PLAN, Affects.JOB

    shard_size: int | None = None
    """Ranks that share one copy of the model; the groups replicate it (default: all). Usually a node's devices."""
    ep_size: int | None = None
    """Ranks that divide each layer's experts, and exchange tokens instead of weights (default: chosen for the node)."""
    cp_size: int = 1
    """Ranks that each take a part of the same micro-batch's tokens, for samples that are too long for one device."""
    frozen_weights: Literal["auto", "whole", "sharded"] = "auto"
    """Whole ones are never gathered, but take more memory (auto: whole if they fit and there is no --shard-size)."""
    cpu_offload: bool = False
    """Keep the shards, their gradients and the optimizer on the host."""
    reshard_after_forward: bool = True
    """Free each layer's gathered weights after its forward pass, and gather them again for the backward."""
    prefetch: int = 0
    """Gather this many layers ahead; 0 leaves it to FSDP2, which overlaps one."""
    world_size: Annotated[int | None, UsedBy("plan"), COMMON] = None
    """The number of devices to plan for."""
    node_size: Annotated[int, UsedBy("plan")] = 8
    """How many of them are in one node."""
    device_memory_gib: Annotated[float | None, COMMON] = None
    """The memory of each device, for a plan and for choosing the mesh (default: what the device reports)."""
    host_memory_gib: float | None = None
    """The memory of each node, likewise (default: not judged by `plan`; else what the host reports)."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_at_least(0, "prefetch", "device_memory_gib", "host_memory_gib")
        self.require_at_least(1, "shard_size", "ep_size", "cp_size", "world_size", "node_size")
        if self.cpu_offload and self.frozen_weights == "whole":
            raise InputError("--cpu-offload keeps weights on the host, so it cannot go with --frozen-weights whole")

    def mesh(self, world_size: int) -> Mesh:
        """What the flags say, with plain sharding wherever they are silent."""
        sizes = world_size, self.shard_size or world_size, self.ep_size or 1
        mesh = Mesh(*sizes, self.cpu_offload, self.reshard_after_forward, self.prefetch, cp_size=self.cp_size)
        return replace(mesh, frozen_whole=self.frozen_weights == "whole")


@dataclass(frozen=True)
class SamplingSettings(Settings):
    """A further base for the config of a recipe that passes it to `generate`."""

    GROUP = "sampling", UsedBy("predict"), Affects.OUTPUTS

    temperature: Annotated[float, COMMON] = 0.0
    """Draw each token at this temperature, as --seed decides; 0 takes the likeliest."""
    top_p: float = 1.0
    """Draw only from the likeliest tokens whose probabilities add up to this."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_at_least(0, "temperature")
        if not 0 < self.top_p <= 1:
            raise InputError(f"--top-p must be above 0 and at most 1, not {self.top_p}")
        if self.top_p < 1 and not self.temperature:
            raise InputError("--top-p needs a --temperature above 0, such as 1")

    def with_sampling(
        self, temperature: float | None = None, top_p: float | None = None, seed: int | None = None
    ) -> Self:
        given: dict[str, Any] = {"temperature": temperature, "top_p": top_p, "seed": seed}
        return replace(self, **{name: value for name, value in given.items() if value is not None})


@dataclass(frozen=True)
class ServerSettings(Settings):
    GROUP = "a server", UsedBy("eval", "predict"), Affects.OUTPUTS
    # A server goes by its own.
    NOT_FOR_SERVER: ClassVar = (
        "dtype",
        "quantize",
        "processor_path",
        "min_pixels",
        "max_pixels",
        "no_repeat_ngram_size",
    )

    server: Annotated[str | None, COMMON] = None
    """Get the answers from an OpenAI-compatible server at this URL. --load still gives the prompt and the limits."""
    server_model: str | None = None
    """Which of its models to ask (default: its only one). A key goes into the variable TUNEBOOK_SERVER_KEY."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.server_model and self.server is None:
            raise InputError("--server-model needs --server")
        if self.server is not None and not re.fullmatch(r"https?://[^\s/@?#]+(/[^\s@?#]*)?", self.server):
            raise InputError("--server takes a URL such as http://127.0.0.1:8000, with any key in TUNEBOOK_SERVER_KEY")

    def with_method_defaults(self, given: Collection[str]) -> Self:
        if self.server and (name := next((name for name in self.NOT_FOR_SERVER if name in given), None)):
            raise InputError(f"{flag(name)} cannot be sent to a --server. Set it where the model is served")
        return super().with_method_defaults(given)


@dataclass(frozen=True)
class PreferenceSettings(SamplingSettings):
    """A further base for the config of a recipe that trains with `Preference`, and has the verb `pairs`."""

    GROUP = "preference tuning", TRAINING, Affects.WEIGHTS

    objective: Annotated[Literal["sft", "dpo", "simpo"], UsedBy("train", "check", "plan")] = "sft"
    """Imitate each answer (sft), or learn to prefer a chosen answer to a rejected one."""
    beta: float | None = None
    """Scales the margin between the two answers; higher moves the model less (default: 0.1 for dpo, 2 for simpo)."""
    simpo_gamma: float = 0.5
    """The margin that simpo aims to exceed."""
    sft_weight: float = 0.0
    """Add this much of the chosen answer's loss per token, which keeps that answer likely (1 for dpo)."""
    draws: Annotated[int, UsedBy("pairs"), Affects.OUTPUTS, COMMON] = 4
    """Answers to sample for each row besides the likeliest one, at --temperature or else at 1."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_at_least(1e-6 if self.trains_on_pairs else 0, "beta")
        self.require_at_least(0, "simpo_gamma", "sft_weight", "draws")
        if (self.objective == "sft" and self.beta) or (self.sft_weight and not self.trains_on_pairs):
            raise InputError("--beta and --sft-weight need --objective dpo or simpo")
        if self.objective != "simpo" and self.simpo_gamma != PreferenceSettings.simpo_gamma:
            raise InputError("--simpo-gamma needs --objective simpo")

    def with_method_defaults(self, given: Collection[str]) -> Self:
        config = super().with_method_defaults(given)
        return replace(config, sft_weight=1.0) if self.objective == "dpo" and "sft_weight" not in given else config

    @property
    def trains_on_pairs(self) -> bool:
        return self.objective in ("dpo", "simpo")


@dataclass(frozen=True)
class LanguageConfig(MeshSettings, LoraSettings, RunConfig):
    """What the recipes for sharded, text-writing models have."""

    GROUP = "lengths and kernels", RUNNING, Affects.JOB

    # Exporting works from disk to disk here, and draws no weights.
    seed: Annotated[int, RUNNING_AND_PLAN] = 42
    init_strategy: Annotated[InitStrategy | None, RUNNING] = None
    micro_batch_size: Annotated[int | None, PLANNING] = None
    """Samples per forward pass on one rank, instead of as many as --micro-batch-tokens holds."""
    micro_batch_tokens: Annotated[int | None, PLANNING] = None
    """Pack samples into a forward pass up to so many tokens (default: --seq-length). It changes memory, not results."""
    sample_tokens: Annotated[int | None, UsedBy("plan")] = None
    """Plan for samples of text that have so many tokens, instead of for those in --data-path."""
    eval_batch_size: Annotated[int | None, RUNNING_AND_PLAN] = None
    """The most answers that a rank writes at a time (default: what half of the free memory holds; 16 for --server)."""
    eval_batch_tokens: Annotated[int, RUNNING_AND_PLAN] = 16384
    """The most tokens of prompts and references in one pass of an evaluation. A longer sample goes alone."""
    eval_generate: Annotated[int | None, TRAINING, Affects.SCORES] = None
    """During training, generate for only this many evaluation samples, always the same. The loss covers all."""
    seq_length: Annotated[int, READING, Affects.WEIGHTS | Affects.OUTPUTS, COMMON] = 4096
    """The most tokens in a training sample; a longer one is a bad row. Above 32768, any row may have more text."""
    cut_long_samples: Annotated[bool, UsedBy("train", "check", "plan"), Affects.WEIGHTS | Affects.OUTPUTS] = field(
        default=False, kw_only=True
    )
    """Cut a longer sample at --seq-length instead. Its answer then lacks its end and its stop token."""
    max_new_tokens: Annotated[int, RUNNING_AND_PLAN, Affects.ANSWERS, COMMON, FROM_DATA] = 512
    """The most tokens to generate for an answer. Unless it is given, it rises to fit the longest reference."""
    attn_impl: Annotated[Attention, RUNNING_AND_PLAN] = "auto"
    """The attention kernel (auto: flash_attn on a GPU where it is installed, else sdpa)."""
    fused_ops: bool = True
    """On an NPU, use its fused operators for experts, RMSNorm, rotary and packed attention."""
    cache_vision: Annotated[bool | None, UsedBy("train", "pairs")] = None
    """Cache a frozen vision encoder's output before step 1 (default: as the steps go, if an image will come again)."""
    cache_gib: Annotated[float, UsedBy("train", "pairs")] = 100.0
    """The size limit for that, within the whole cache's TUNEBOOK_CACHE_GIB."""
    # The settings that have no default for this model, each with the reason. A row must then bring its own value.
    undecided: Annotated[tuple[tuple[str, str], ...], UsedBy()] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_at_least(2, "seq_length", "sample_tokens")
        self.require_at_least(1, "max_new_tokens", "micro_batch_tokens", "eval_batch_tokens")
        self.require_at_least(0, "cache_gib", "eval_generate")
        if self.eval_generate == 0 and self.export_best and self.export_best.rpartition("/")[2] != "loss":
            raise InputError(f"--export-best {self.export_best} needs generated answers, so not --eval-generate 0")
        if self.cp_size > 1 and self.attn_impl not in ("auto", "sdpa"):
            raise InputError(f"--cp-size needs --attn-impl sdpa, not {self.attn_impl}")

    @classmethod
    def before_recording(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        return super().before_recording(stored) | {"cut_long_samples": True}

    def default_for_row(self, name: str) -> Any:
        """The value of a setting for a row that has none of its own."""
        if reason := dict(self.undecided).get(name):
            choice = flag(name) + f" or {flag(f'no_{name}')}" * is_switch(get_type_hints(type(self))[name])
            raise InputError(f"{reason}. Choose with {choice}, or give each row its own")
        return getattr(self, name)

    def data_ranks(self, world_size: int) -> int:
        if world_size % self.cp_size:
            raise InputError(f"--cp-size {self.cp_size} does not divide the {world_size} rank(s)")
        return world_size // self.cp_size

    @property
    def planned_rows(self) -> int:
        """The answers that a plan's figures for a generated token assume at a time."""
        return self.eval_batch_size or EVAL_BATCH_SIZE

    @property
    def longest_sample(self) -> int:
        return self.seq_length * (2 if isinstance(self, PreferenceSettings) and self.trains_on_pairs else 1)

    @property
    def most_default_workers(self) -> int:
        """Every rank of a context-parallel group holds all the pixels of its long samples."""
        return 1 if self.cp_size > 1 else super().most_default_workers

    def token_limit(self, *, evaluation: bool = False) -> int | None:
        if evaluation:
            return self.eval_batch_tokens
        return self.micro_batch_tokens or (None if self.micro_batch_size else self.seq_length)

    @property
    def largest_micro_batch(self) -> int:
        """In tokens. A sample that is longer than the limit goes alone."""
        by_samples = self.micro_batch_size and self.micro_batch_size * self.seq_length
        return max(self.seq_length, min(filter(None, (by_samples, self.token_limit()))))


@dataclass(frozen=True)
class PreferenceConfig(ServerSettings, PreferenceSettings, LanguageConfig):
    """What such a recipe has if it also samples, asks a server, mines pairs and trains on them."""
