"""NVIDIA's megatron-core under expert parallelism. Here `megatron` is its package.

Its grouped products need a GPU, so its experts are sequential. PyTorch's fused attention, AdamW and
clipping stand in for Transformer Engine's, and its own compiled SwiGLU and loss are on.
"""

from benchmarks.experts.scenarios import Mixture
from benchmarks.training.megatron_core_peers import Step, on_cpu


def steps(scenario: Mixture, dispatcher: str, flags: str = "") -> Step:
    flags += f" {scenario.expert_flags} --moe-token-dispatcher-type {dispatcher}"
    return on_cpu(scenario, fused=True, flags=flags)
