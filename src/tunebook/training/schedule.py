"""The learning rate as a function of the step."""

import math

from tunebook.settings.common import OptimizerSettings


def learning_rate(step: int, total_steps: int, config: OptimizerSettings) -> float:
    """Steps count from 1, and none has a rate of zero: the warm-up ends at the peak, and the decay starts from it."""
    warmup_steps = math.ceil(round(config.warmup_ratio * total_steps, 6))
    if step <= warmup_steps:
        return config.lr * step / warmup_steps
    progress = (step - 1 - warmup_steps) / (total_steps - warmup_steps)
    factors = {"cosine": (1 + math.cos(math.pi * progress)) / 2, "linear": 1 - progress, "constant": 1.0}
    return config.lr * factors[config.lr_schedule]
