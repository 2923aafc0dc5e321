"""The mixtures that are trained, and by whom."""

from dataclasses import dataclass, replace

from benchmarks.training.scenarios import COMPILED, Scenario

DENSE = "megatron3d, dense"
_LLAMA = """--normalization RMSNorm --swiglu --disable-bias-linear --position-embedding-type rope
    --untie-embeddings-and-output-weights"""


@dataclass(frozen=True)
class Mixture(Scenario):
    """A Mixtral. Its dense twin has one MLP as wide as a token's experts together."""

    experts: int = 16
    top: int = 2
    expert_size: int = 512
    ep: int = 1

    @property
    def flops_a_token(self) -> int:
        """Those of the experts that a token meets."""
        mlp = 3 * self.top * self.expert_size + self.experts
        block = 2 * self.hidden * (4 * self.hidden + mlp + self.length)
        return 3 * (self.layers * block + 2 * self.hidden * self.vocabulary)

    @property
    def expert_flags(self) -> str:
        """Those that we and Megatron-LM share."""
        return f"""
            {_LLAMA} --num-experts {self.experts} --moe-router-topk {self.top}
            --moe-ffn-hidden-size {self.expert_size} --moe-aux-loss-coeff 0.01
            --expert-model-parallel-size {self.ep}
        """

    def as_mixture(self) -> Scenario:
        return replace(self, flags=f"{self.expert_flags} {self.flags}")

    def as_dense(self) -> Scenario:
        width = self.top * self.expert_size
        return replace(self, flags=f"{_LLAMA} --ffn-hidden-size {width} {self.flags}")


# Of transformers' implementations, deepgemm and sonicmoe need a GPU, and auto picks one of the
# others. batched_mm copies a weight for each choice, which here would be 10 GB a layer.
_GROUPED = "HF grouped_mm", f"HF grouped_mm{COMPILED}"
_OTHERS = "HF grouped_mm, untuned", "HF eager", f"HF eager{COMPILED}"
_NARROW = "HF bf16 weights", f"HF bf16 weights{COMPILED}"
_CORE = "megatron-core", "megatron-core, allgather", "megatron-core, ZeRO-1"
_SMALL = Mixture("16 experts, top 2", 4, 384, 6, 512, 8192, 4, 8, (DENSE, *_GROUPED, *_OTHERS))

SCENARIOS = {
    "mixture": _SMALL,
    # This means something only on a CPU with bf16 instructions.
    "bf16": replace(_SMALL, precision="bf16", peers=(DENSE, *_NARROW, *_GROUPED, *_OTHERS[1:])),
    # An expert then has 64 rows at a time, not 256.
    "small-groups": replace(
        _SMALL, title="16 experts, top 2, micro-batch 1", micro_batch=1, peers=(DENSE, *_GROUPED)
    ),
    "ep": replace(
        _SMALL,
        title="16 experts, top 2, EP=2",
        ranks=2,
        ep=2,
        flags="--zero-stage 1 --moe-aux-loss-samples 4",
        peers=(*_CORE, f"megatron-core{COMPILED}"),
    ),
}
