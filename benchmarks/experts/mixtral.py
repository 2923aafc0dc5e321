"""transformers' Mixtral. It is spared the balancing loss, which we pay for."""

import torch
from transformers import MixtralConfig, MixtralForCausalLM

from benchmarks.experts.scenarios import Mixture
from benchmarks.training.one_process import Step, training_steps
from benchmarks.training.plain_gpt import cross_entropy, padded_vocabulary


def steps(scenario: Mixture, implementation: str, dtype: str = "float32") -> Step:
    """`dtype` is that of the weights and moments. `grouped_mm` follows it, and not autocast."""
    config = MixtralConfig(
        vocab_size=padded_vocabulary(scenario),
        max_position_embeddings=scenario.length,
        hidden_size=scenario.hidden,
        num_hidden_layers=scenario.layers,
        num_attention_heads=scenario.heads,
        num_key_value_heads=scenario.heads,
        intermediate_size=scenario.expert_size,
        num_local_experts=scenario.experts,
        num_experts_per_tok=scenario.top,
        attn_implementation="sdpa",
        experts_implementation=implementation,
        use_cache=False,
    )
    model = MixtralForCausalLM(config).to(getattr(torch, dtype)).train()
    if scenario.compiles_blocks:
        for block in model.model.layers:
            block.compile()
    return training_steps(
        scenario, model, lambda tokens, labels: cross_entropy(model(tokens).logits, labels)
    )
