"""From logits to tokens. As with dropout, a draw is a function of its place, on any layout."""

import torch
from torch import Tensor

from megatron import kernels
from megatron.config.inference import SamplingConfig

#: They nearly always hold the nucleus, and a sort of the whole vocabulary takes longer than a step.
_LIKELY_ENOUGH = 512


def draws(seed: int, samples: list[int], step: int, device: torch.device) -> Tensor:
    """Uniform in [0, 1), one for each sample."""
    keys = [kernels.random_key(seed, f"sample {sample}, token {step}") for sample in samples]
    return torch.tensor([(key >> 10) / 2**53 for key in keys], dtype=torch.float64, device=device)


def choose(logits: Tensor, config: SamplingConfig, uniform: Tensor) -> Tensor:
    """One id for each row. Temperature, top-k and top-p apply in that order."""
    if config.is_greedy:
        return logits.argmax(-1)
    probabilities = (
        (logits.float() - logits.amax(-1, keepdim=True)) / max(config.temperature, 1e-30)
    ).softmax(-1)
    ids = None
    if config.top_k:
        probabilities, ids = probabilities.topk(min(config.top_k, logits.shape[-1]))
        probabilities = probabilities / probabilities.sum(-1, keepdim=True)
    elif config.nucleus < 1:
        likely, ids = probabilities.topk(min(_LIKELY_ENOUGH, logits.shape[-1]))
        if bool((likely.sum(-1) <= config.nucleus).any()):
            likely, ids = probabilities.sort(descending=True)
        probabilities = likely
    totals = probabilities.cumsum(-1, dtype=torch.float64)
    last = torch.full_like(totals[:, :1], totals.shape[1] - 1, dtype=torch.int64)
    if config.nucleus < 1:
        last = last.minimum((totals < config.nucleus).sum(-1, keepdim=True))
    place = torch.searchsorted(totals, uniform[:, None] * totals.gather(1, last), right=True)
    place = place.minimum(last)
    return (place if ids is None else ids.gather(1, place))[:, 0]
