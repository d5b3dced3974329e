"""The sampling filters that the kernels do not have, one row at a time."""

import math

import torch
from torch import Tensor

from engine.recipe import Recipe

_COLDEST = 1e-5


def filters_here(recipe: Recipe) -> bool:
    """Whether top-k and top-p are applied here too, because something has to follow them."""
    steering = recipe.steering
    if steering is None:
        return False
    return steering.typical_p < 1 or steering.logprobs_mode == "processed_logprobs"


def scaled(logits: Tensor, temperature: float) -> Tensor:
    return (logits - logits.max()) / max(temperature, _COLDEST) if temperature else logits


def warp(logits: Tensor, recipe: Recipe) -> None:
    """Rule tokens out in place: by min-p, then top-k, top-p and typical-p."""
    steering = recipe.steering
    if steering is None or not recipe.temperature:
        return
    if steering.min_p:
        too_rare = scaled(logits, recipe.temperature) < math.log(steering.min_p)
        logits.masked_fill_(too_rare, -torch.inf)
    if not filters_here(recipe):
        return
    if 0 < recipe.top_k < len(logits):
        logits.masked_fill_(logits < logits.topk(recipe.top_k).values[-1], -torch.inf)
    if recipe.top_p < 1:
        _keep_share(logits, recipe.temperature, recipe.top_p, order=-logits)
    if steering.typical_p < 1:
        surprise = -scaled(logits, recipe.temperature).log_softmax(0)
        entropy = (surprise * (-surprise).exp()).nansum()
        _keep_share(logits, recipe.temperature, steering.typical_p, (surprise - entropy).abs())


def _keep_share(logits: Tensor, temperature: float, share: float, order: Tensor) -> None:
    """Keep the fewest tokens, lowest in `order` first and ties included, that hold `share`."""
    ordered, tokens = order.sort()
    running = scaled(logits, temperature).softmax(0)[tokens].cumsum(0)
    last = (running < share * running[-1]).sum(0, keepdim=True)
    logits.masked_fill_(order > ordered[last], -torch.inf)
