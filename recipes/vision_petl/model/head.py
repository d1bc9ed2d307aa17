"""A new head starts as a logistic regression on the features, so that it is trained however few the steps are."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import nn

from tunebook import BadRow, log
from tunebook.data import Batches, evaluation_batches
from tunebook.hardware import ranks
from tunebook.training import evaluating

from ..config import Config
from ..data import Images, ImageSample
from ..loss import Loss, losses
from .backbone import Backbone
from .loading import Loaded
from .methods import METHODS
from .probe import backbone_features, collate, ends_in_head

IMAGES_MEASURED, MOST_IMAGES_FITTED = 8, 10_000
FEATURE_LENGTH = 10  # Centred features are scaled to this, so that the penalty means the same for every backbone.
BIAS_INPUT = 0.5  # The bias has a penalty too, so that a class that is rare among the images keeps a chance.
# As a share of the mean feature. A head that is fitted to smaller differences is undone by a backbone's first steps.
LEAST_SPREAD_FROZEN, LEAST_SPREAD_TUNED = 1e-4, 0.25
MOST_ITERATIONS = 200


def usual_head_rate(loaded: Loaded, dataset: Images, config: Config, is_probe: bool) -> float:
    """The rate at which a step of AdamW moves a logit by at most 1. Every rank must call this.

    A probe that `fit_head` will train gets a tenth of it, since faster steps only overfit.
    """
    move = 0.1 if is_probe and config.fit_head and not Backbone(loaded.model).heads[0].weight.any() else 1

    def measure() -> float:
        lengths = []
        with evaluating(loaded.model, loaded.dtype) as device:
            if ends_in_head(loaded, dataset.preprocess.blank):
                for index in range(0, len(dataset), math.ceil(len(dataset) / IMAGES_MEASURED)):
                    with suppress(BadRow):  # It is reported when its turn comes.
                        [features] = backbone_features(loaded, [dataset.load(index, 0).inputs.to(device)])
                        lengths.append(features.abs().sum().item() + 1)  # with the bias
        return (
            float(f"{move * len(lengths) / sum(lengths):.1g}") if 0 < sum(lengths) < math.inf else METHODS["linear"].lr
        )

    return ranks.on_main(measure)


def fit_head(
    loaded: Loaded, dataset: Images, batches: Batches[ImageSample], optimizer: torch.optim.Optimizer, config: Config
) -> None:
    """Fits the head's rows that are still zero, and leaves the others. Every rank must call this."""
    head = Backbone(loaded.model).heads[0]
    learning = {weight for group in optimizer.param_groups if group["rate_factor"] for weight in group["params"]}
    if not (config.fit_head and config.lr and {*head.parameters()} <= learning):
        return
    with evaluating(loaded.model, loaded.dtype):
        if not ends_in_head(loaded, dataset.preprocess.blank) or not (is_new := ~head.weight.any(dim=1)).any():
            return
        rows = _features(loaded, dataset, _first_epoch(batches), config)
    weights = Loss(dataset, config, head.weight.device).weights

    def solve() -> dict[str, torch.Tensor]:
        features, labels = (torch.stack(each).to(head.weight.device) for each in zip(*rows, strict=True))
        least_spread = LEAST_SPREAD_FROZEN if learning == {*head.parameters()} else LEAST_SPREAD_TUNED
        state = _regression(head, is_new, features, labels, weights, least_spread)
        return {name: value.cpu() for name, value in state.items()}

    if rows:
        head.load_state_dict(ranks.on_main(solve))
        log.info("the head's %d new class(es) start from a logistic regression on %d images", is_new.sum(), len(rows))


def _first_epoch(batches: Batches[ImageSample]) -> list[int]:
    """Its samples, as far as the run gets. Of a large one, those of evenly spaced steps."""
    steps = min(batches.total_steps, batches.order.steps_per_epoch)
    stride = math.ceil(steps * batches.order.batch_size / MOST_IMAGES_FITTED)
    return sorted(index for step in range(1, steps + 1, stride) for index in batches.order.indices(step))


@dataclass
class _Chosen:
    """Some samples of a dataset. Bad rows and notes are left to the steps, which report them."""

    dataset: Images
    indices: list[int]
    fingerprint: str = ""

    def __len__(self) -> int:
        return len(self.indices)

    def cost(self, index: int) -> int:
        return 1

    def load(self, index: int, epoch: int) -> ImageSample:
        try:
            return replace(self.dataset.load(self.indices[index], epoch), index=index, notes=())
        except BadRow:
            label = 0 if self.dataset.label_sets is None else [0] * len(self.dataset.classes)
            return ImageSample(index=-1, tokens=1, inputs=self.dataset.preprocess.blank, label=label)


def _features(
    loaded: Loaded, dataset: Images, indices: list[int], config: Config
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each image's features and label, from all ranks."""
    rows = {}
    for micro_batch in evaluation_batches(_Chosen(replace(dataset, augment_seed=None), indices), config, "fitting"):
        inputs, labels = collate(loaded, dataset, micro_batch)
        features = inputs if inputs.ndim == 2 else torch.stack(backbone_features(loaded, [*inputs]))
        for sample, own, label in zip(micro_batch.samples, features.cpu(), labels.cpu(), strict=False):
            if sample.index >= 0 and own.isfinite().all():
                rows[sample.index] = own.clone(), label.clone()
    return [*ranks.gather_by_index(rows).values()]


def _regression(
    head: nn.Linear,
    is_new: torch.Tensor,
    features: torch.Tensor,
    labels: torch.Tensor,
    weights: torch.Tensor | None,
    least_spread: float,
) -> dict[str, torch.Tensor]:
    """The head's weights that minimise the summed loss plus half the squared norm of the new rows, by L-BFGS."""
    state = {name: value.clone() for name, value in head.state_dict().items()}
    known = nn.functional.linear(features, state["weight"], state.get("bias"))
    if features.device.type == "cpu":  # Accelerators may lack fp64.
        features, weights = features.double(), weights if weights is None else weights.double()
    centre = features.mean(dim=0) * ("bias" in state)
    spread = (features - centre).square().sum(dim=1).mean().sqrt()
    scale = FEATURE_LENGTH / (max(spread.item(), least_spread * centre.norm().item()) or 1)
    inputs = nn.functional.pad((features - centre) * scale, (0, 1), value=BIAS_INPUT * ("bias" in state))
    rows = inputs.new_zeros(len(is_new), inputs.shape[1]).requires_grad_()
    solver = torch.optim.LBFGS([rows], max_iter=MOST_ITERATIONS, history_size=20, line_search_fn="strong_wolfe")
    decisions = labels[0].numel()  # A multi-label loss is a mean over the classes.

    def objective() -> torch.Tensor:
        solver.zero_grad()
        total = decisions * losses(known + inputs @ (rows * is_new[:, None]).T, labels, weights).sum()
        total = (total + rows.square().sum() / 2) / len(inputs)
        total.backward()
        return total

    solver.step(objective)
    slopes = rows.detach()[:, :-1] * scale
    state["weight"] += slopes
    if "bias" in state:
        state["bias"] += BIAS_INPUT * rows.detach()[:, -1] - slopes @ centre
    return state
