"""A few steps of LoRA on real experts, through the engine. Rank 0 writes the losses and the last gradients."""

import sys
from dataclasses import dataclass

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tunebook import LanguageConfig
from tunebook.core.shards import whole
from tunebook.data import Batches
from tunebook.hardware import ranks
from tunebook.model.experts import laid_out_by_expert, to_file_layout
from tunebook.sources.models import find_source
from tunebook.training import TrainStep, build_optimizer
from tunebook.vlm import Parts, TextSample, next_token_loss, prepare

MODEL, STEPS, RANK, LR = "ibm-granite/granite-3.1-1b-a400m-instruct", 3, 4, 1e-4
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
TEXTS = [
    "Caroline minuscule spread through the scriptoria of Europe in the ninth century.",
    "def mean(values):\n    return sum(values) / len(values)",
    "Die Rechnung ist bis zum 15. März ohne Abzug zu zahlen.",
    "A router sends each token to eight of the 32 experts, and weighs what they return.",
]
PARTS = Parts(
    units=lambda model: model.model.layers,
    freeze=lambda model, _: [weight.requires_grad_("lora_" in name) for name, weight in model.named_parameters()],
    lora_modules="",
    lora_parameters=EXPERTS,
    example_picture=None,
    build=AutoModelForCausalLM.from_config,
)


@dataclass
class Texts:
    tokens: list
    fingerprint: str = ""

    def __len__(self):
        return len(self.tokens)

    def cost(self, index):
        return len(self.tokens[index])

    def load(self, index, epoch):
        places = torch.arange(length := self.cost(index))
        inputs = {"input_ids": self.tokens[index], "positions": places[None], "supervised": places > 0}
        return TextSample(index=index, tokens=length, count=length - 1, prompt_length=1, **inputs)


def tokens():
    return [torch.tensor(ids) for ids in AutoTokenizer.from_pretrained(MODEL)(TEXTS)["input_ids"]]


def main(output, quantize):
    ranks.start_process_group(torch.device("cpu"))
    config = LanguageConfig(
        device="cpu",
        dtype="fp32",
        lora_rank=RANK,
        lr=LR,
        lr_schedule="constant",
        warmup_ratio=0,
        clip_grad=0,
        train_iters=STEPS,
        global_batch_size=len(TEXTS),
        num_workers=0,
        ep_size=ranks.world_size(),
        quantize=quantize,
    )
    loaded = prepare(AutoConfig.from_pretrained(MODEL), PARTS, config, find_source(MODEL), training=True)
    model, gradients = loaded.model, {}
    optimizer, by_expert = build_optimizer(model, config, loaded.dtype), laid_out_by_expert(model)

    def keep_gradients(*_):
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                gradients[name] = (to_file_layout if name in by_expert else torch.clone)(whole(weight.grad))

    optimizer.register_step_pre_hook(keep_gradients)
    step = TrainStep(model, optimizer, config, STEPS, loaded.dtype)
    batches = Batches(Texts(tokens()), config).after(0, padded=loaded.padded)
    losses = [step(batch, lambda own: next_token_loss(model, own.samples, loaded.dtype))["loss"] for batch in batches]
    if ranks.rank() == 0:
        torch.save((losses, gradients), output)


if __name__ == "__main__":
    main(*sys.argv[1:])
