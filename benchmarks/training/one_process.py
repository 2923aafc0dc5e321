"""The peers that train in one process. Each returns a function that takes one whole step."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from benchmarks.training.plain_gpt import (
    CLIP,
    Gpt,
    adamw,
    batches,
    cross_entropy,
    padded_vocabulary,
)
from benchmarks.training.scenarios import Scenario

Step = Callable[[], float]


def eager(scenario: Scenario) -> Step:
    model = _gpt(scenario)
    return training_steps(scenario, model, model)


def compiled(scenario: Scenario) -> Step:
    model = _gpt(scenario)
    return training_steps(scenario, model, torch.compile(model, dynamic=False))


def compiled_by_block(scenario: Scenario) -> Step:
    """Deep models take minutes to compile whole, and one block's code serves them all."""
    model = _gpt(scenario)
    for layer in model.embedding, *model.blocks:
        layer.compile(dynamic=False)
    model.loss = torch.compile(model.loss, dynamic=False)
    return training_steps(scenario, model, model)


def transformers_gpt2(scenario: Scenario) -> Step:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=padded_vocabulary(scenario),
        n_positions=scenario.length,
        n_embd=scenario.hidden,
        n_layer=scenario.layers,
        n_head=scenario.heads,
        activation_function="gelu_pytorch_tanh",
        attn_implementation="sdpa",
        use_cache=False,
        bos_token_id=0,
        eos_token_id=0,
        **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), scenario.dropout),
    )
    model = GPT2LMHeadModel(config).train()
    return training_steps(
        scenario, model, lambda tokens, labels: cross_entropy(model(tokens).logits, labels)
    )


def _gpt(scenario: Scenario) -> Gpt:
    with torch.device(scenario.device):
        return Gpt(scenario)


def training_steps(
    scenario: Scenario, model: nn.Module, loss_of: Callable[[Tensor, Tensor], Tensor]
) -> Step:
    optimizer, data = adamw(model.parameters()), batches(scenario)

    def step() -> float:
        micro_batches, total = next(data), 0
        for tokens, labels in micro_batches:
            with torch.autocast(scenario.device, torch.bfloat16, scenario.precision == "bf16"):
                loss = loss_of(tokens, labels) / len(micro_batches)
            loss.backward()
            total += loss.detach()
        nn.utils.clip_grad_norm_(model.parameters(), CLIP, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return float(total)

    return step
