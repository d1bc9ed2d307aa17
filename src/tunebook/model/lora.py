"""LoRA through peft, added in place so that the model keeps its class and works on the meta device."""

import json
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer, ParamWrapper
from torch import nn

from tunebook.core.errors import InputError, first_few, log
from tunebook.core.seeds import seeded
from tunebook.core.shards import assign
from tunebook.model.bnb import import_bitsandbytes
from tunebook.model.parameters import matches, plain_name
from tunebook.settings.language import LoraSettings
from tunebook.settings.marks import flag
from tunebook.sources.adapters import unhandled_settings
from tunebook.sources.models import Source

ADAPTER = "default"
LORA_GROUP = {"lora": (".lora_A.", ".lora_B.")}


def choose_lora(
    model: nn.Module,
    config: LoraSettings,
    source: Source,
    modules: str,
    parameters: list[str],
    named: Mapping[str, str] | None = None,
) -> dict[str, Any] | None:
    """peft's settings for this run: those of a loaded adapter, else new ones from the flags, else None.

    `modules` is a regular expression for whole names of linear layers; `parameters` are name endings of fused experts.
    `named` has more such expressions, for --lora-targets.
    """
    if not (source.tuning or config.lora_rank):
        if idle := [
            name for name in ("lora_alpha", "lora_targets", "lora_dropout", "use_rslora") if getattr(config, name)
        ]:
            raise InputError(f"{flag(idle[0])} needs --lora-rank")
        return None
    if config.lora_targets:
        targets = _chosen_targets(model, config.lora_targets, parameters, named or {})
    else:
        targets = {
            # Whole names: with experts, peft cuts a pattern down to its last part, and adapts the vision encoder too.
            "target_modules": [name for name, _ in model.named_modules() if re.fullmatch(modules, name)],
            "target_parameters": [ending for ending in parameters if _ending_in(model, [ending])],
        }
    if source.tuning:
        _require_same_adapter(config, source.tuning, source.name, targets if config.lora_targets else {})
        log.info("using the LoRA adapter of rank %s in %s", source.tuning.get("r"), source.name)
        return source.tuning
    return lora_settings(
        r=config.lora_rank,
        lora_alpha=config.lora_alpha or 2 * config.lora_rank,
        use_rslora=config.use_rslora,
        base_model_name_or_path=source.name,
        revision=source.revision,
        **targets,
    )


def _ending_in(model: nn.Module, endings: Sequence[str]) -> list[str]:
    return [name for name, _ in model.named_parameters() if name.endswith(tuple(endings))]


def _chosen_targets(
    model: nn.Module, choices: Sequence[str], expert_endings: Sequence[str], named: Mapping[str, str]
) -> dict[str, list[str]]:
    linear = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    experts, chosen = _ending_in(model, expert_endings), set()
    for choice in choices:
        if choice in named:
            found = [name for name in linear if re.fullmatch(named[choice], name)]
        else:
            found = experts if choice == "experts" else [name for name in linear + experts if matches(name, choice)]
        if not found:
            parts, examples = ", ".join([*named, *["experts"] * bool(experts)]), linear[:: max(1, len(linear) // 4)]
            raise InputError(
                f"--lora-targets {choice} matches no linear layer and no routed experts. "
                f"This model's parts are {parts or 'unnamed'}, and its layers' names look like {first_few(examples)}"
            )
        chosen.update(found)
    return {
        "target_modules": [name for name in linear if name in chosen],
        "target_parameters": [*expert_endings] if experts and chosen >= {*experts} else sorted(chosen & {*experts}),
    }


def _require_same_adapter(
    config: LoraSettings, tuning: Mapping[str, Any], name: str, targets: Mapping[str, list[str]]
) -> None:
    rank, alpha = tuning.get("r"), tuning.get("lora_alpha")
    advice = "To tune with other settings, fold it in first with `export --merge`"
    if tuning.get("peft_type") != "LORA":
        raise InputError(f"{name} is not a LoRA adapter")
    if config.lora_rank not in (0, rank) or config.lora_alpha not in (None, alpha):
        raise InputError(f"{name} holds an adapter of rank {rank} and alpha {alpha}. {advice}")
    if config.use_rslora and not tuning.get("use_rslora"):
        raise InputError(f"{name} holds an adapter without rsLoRA. {advice}")
    if any({*names} != {*(tuning.get(key) or ())} for key, names in targets.items()):
        raise InputError(f"{name} holds an adapter with other targets than --lora-targets names. {advice}")


def lora_settings(**options: Any) -> dict[str, Any]:
    """The content of adapter_config.json, without any defaults of a later peft that loading would refuse."""
    settings = json.loads(json.dumps(LoraConfig(**options).to_dict(), default=sorted))
    unknown = unhandled_settings(settings)
    return {key: value for key, value in settings.items() if key not in unknown}


def inject_lora(model: nn.Module, config: LoraConfig, **options: Any) -> None:
    """peft's `inject_adapter_in_model`, which then fetches no kernel from the hub."""
    import_bitsandbytes()
    inject_adapter_in_model(config, model, ADAPTER, **options)


def add_lora(model: nn.Module, settings: Mapping[str, Any]) -> None:
    """Saved modules get no copy, as they would in peft: their tuned weights take the place of the base's."""
    try:
        config = LoraConfig.from_peft_type(**{**settings, "modules_to_save": None})
        inject_lora(model, config, low_cpu_mem_usage=True)
    except ValueError as error:
        raise InputError(f"peft cannot add this adapter to the model: {error!s:.400}") from None


def with_dropout(model: nn.Module, settings: Mapping[str, Any], share: float) -> dict[str, Any]:
    """Sets it on the model's adapters. The settings say so only where peft would load them: without fused experts."""
    layers = [
        layer for layer in model.modules() if isinstance(layer, LoraLayer) and not isinstance(layer, ParamWrapper)
    ]
    if share and not layers:
        raise InputError("--lora-dropout does not apply to routed experts, and nothing else has an adapter")
    for layer in layers:
        layer.lora_dropout[ADAPTER] = nn.Dropout(share)
    return {**settings, "lora_dropout": 0.0 if settings.get("target_parameters") else share}


def is_lora(name: str) -> bool:
    return any(part in name for part in LORA_GROUP["lora"])


def reset_lora(model: nn.Module, seed: int) -> None:
    """peft's initialisation, drawn by name so that it is the same on any number of ranks."""
    for name, parameter in model.named_parameters():
        if is_lora(name):
            value = torch.zeros(parameter.shape)
            if ".lora_A." in name:
                with seeded(seed, name):
                    nn.init.kaiming_uniform_(value, a=math.sqrt(5))
            assign(parameter, value)


def lora_layers(model: nn.Module) -> dict[str, str]:
    """For each weight that has an adapter, by plain name: the name of the adapter's layer."""
    return {
        plain_name(f"{name}.{getattr(layer, 'parameter_name', 'weight')}"): name
        for name, layer in model.named_modules()
        if isinstance(layer, LoraLayer)
    }


def adapted_weights(model: nn.Module) -> dict[str, str]:
    """`lora_layers`, for folding the adapters in."""
    layers = lora_layers(model)
    if tied := sorted(tied_names(model).intersection(layers)):
        raise InputError(f"the adapter on {first_few(tied)} cannot be merged: that weight is tied to another")
    return layers


def tied_names(model: nn.Module) -> set[str]:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    uses = Counter(parameters.values())
    return {plain_name(name) for name, parameter in parameters.items() if uses[parameter] > 1}


def lora_factors(layer_name: str) -> list[str]:
    return [f"{layer_name}.{factor}.{ADAPTER}.weight" for factor in ("lora_A", "lora_B")]


def lora_update(model: nn.Module, layer_name: str, factors: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """What one adapter adds to its weight, in fp32, given its whole factors. The model's own tensors are not read."""
    layer: Any = model.get_submodule(layer_name)
    base, weight = layer.get_base_layer(), getattr(layer, "parameter_name", "weight")
    # peft takes the device and dtype from the base weight, so that gets a dummy without memory.
    values = {(base, weight): torch.zeros(()).expand(getattr(base, weight).shape)}
    for name in lora_factors(layer_name):
        values[model.get_submodule(name.removesuffix(".weight")), "weight"] = factors[name].float()
    originals = {key: getattr(*key) for key in values}
    for (module, attribute), value in values.items():
        setattr(module, attribute, nn.Parameter(value, requires_grad=False))
    update: torch.Tensor = layer.get_delta_weight(ADAPTER)
    for (module, attribute), original in originals.items():
        if not isinstance(original, nn.Parameter):  # the shape of a quantised weight
            delattr(module, attribute)
        setattr(module, attribute, original)
    return update
