"""What is trained, on how many ranks, and by whom."""

from dataclasses import dataclass, replace
from pathlib import Path

COMPILED = ", blocks compiled"


@dataclass(frozen=True)
class Scenario:
    title: str
    layers: int
    hidden: int
    heads: int
    length: int
    vocabulary: int
    micro_batch: int
    batch: int
    #: Names in `contenders.CONTENDERS`.
    peers: tuple[str, ...]
    #: Ours, beyond those that the fields above stand for.
    flags: str = ""
    #: A block's matrices have this many times hidden² weights.
    block_size: float = 12
    dropout: float = 0.0
    ranks: int = 1
    tp: int = 1
    pp: int = 1
    device: str = "cpu"
    precision: str = "fp32"
    steps_a_turn: int = 1
    #: Whether the contenders run one after another, not interleaved, as they would not fit.
    serial: bool = False
    #: Whether peers get allocator settings for speed. The default ones use less memory.
    for_speed: bool = True
    #: Set for a peer whose name ends in `COMPILED`.
    compiles_blocks: bool = False
    #: The token file's prefix, once it is written.
    data: Path = Path()

    @property
    def tokens_a_step(self) -> int:
        return self.batch * self.length

    @property
    def flops_a_token(self) -> int:
        """Forward and backward, with causal attention and no recomputation."""
        block = 2 * self.block_size * self.hidden**2 + 2 * self.length * self.hidden
        return 3 * (self.layers * block + 2 * self.hidden * self.vocabulary)


def _also_compiled(*peers: str) -> tuple[str, ...]:
    return tuple(peer + ending for peer in peers for ending in ("", COMPILED))


_CORE = "megatron-core", "megatron-core, fused"
_ALONE = "PyTorch, untuned", "PyTorch", "torch.compile", "transformers"
_SMALL = Scenario("Small model", 6, 384, 6, 512, 8192, 1, 8, _ALONE + _CORE, steps_a_turn=2)
_GPT2 = Scenario("GPT-2 124M", 12, 768, 12, 1024, 50257, 1, 2, _ALONE)
_MEMORY = replace(
    _GPT2,
    title="GPT-2 124M at micro-batch 4",
    micro_batch=4,
    batch=4,
    peers=_ALONE[1:],
    serial=True,
    for_speed=False,
)

CPU = {
    "small": _SMALL,
    "gpt2": _GPT2,
    "dropout": replace(_SMALL, title="Small model, dropout 0.1", dropout=0.1),
    "dp": replace(
        _SMALL,
        title="DP=2 with ZeRO-1",
        ranks=2,
        flags="--zero-stage 1",
        peers=(
            *_also_compiled("DDP", "FSDP2", "DeepSpeed ZeRO-1"),
            *_CORE,
            "megatron-core, fused, ZeRO-1",
        ),
    ),
    "pp": replace(
        _SMALL,
        title="PP=2",
        ranks=2,
        pp=2,
        flags="--pipeline-schedule zb-v --pp-partition-method flops",
        peers=(
            "pipelining ZB-V",
            *_also_compiled("pipelining 1F1B", "DeepSpeed pipeline"),
            *_CORE,
            "megatron-core, fused, interleaved",
        ),
    ),
    "tp": replace(
        _SMALL,
        title="TP=2",
        ranks=2,
        tp=2,
        peers=(*_also_compiled("DTensor"), *_CORE),
    ),
    "memory": _MEMORY,
    # Here gradients and activations are alive together, for every contender.
    "memory-accumulating": replace(
        _MEMORY, title="GPT-2 124M, two micro-batches of 4", batch=8, peers=("torch.compile",)
    ),
}

_GPU_GPT2 = replace(
    _GPT2,
    micro_batch=64,
    batch=512,
    peers=("torch.compile",),
    device="cuda",
    precision="bf16",
)
_LLAMA_1B = replace(
    _GPU_GPT2,
    title="Llama 3.2 1B",
    layers=16,
    hidden=2048,
    heads=32,
    length=4096,
    vocabulary=128256,
    micro_batch=4,
    batch=32,
    block_size=14.5,
    flags="""--normalization RMSNorm --swiglu --ffn-hidden-size 8192 --disable-bias-linear
        --group-query-attention --num-query-groups 8 --position-embedding-type rope""",
    peers=(),
)
GPU = {
    "llama": _LLAMA_1B,
    "llama-fp8": replace(
        _LLAMA_1B, title="Llama 3.2 1B in FP8", flags=f"{_LLAMA_1B.flags} --fp8-format hybrid"
    ),
    "gpt2": _GPU_GPT2,
    "dropout": replace(_GPU_GPT2, title="GPT-2 124M, dropout 0.1", dropout=0.1),
    "gpt2-xl": replace(
        _GPU_GPT2,
        title="GPT-2 1.5B",
        layers=48,
        hidden=1600,
        heads=25,
        micro_batch=8,
        batch=128,
        peers=("torch.compile, by block",),
        serial=True,
    ),
    # The last of that run's two stages, with the embedding added. Its batch is 8 times as large.
    "stage": replace(
        _GPU_GPT2,
        title="16 of the 32 layers of GPT 6.7B, recomputed",
        layers=16,
        hidden=4096,
        heads=32,
        length=2048,
        micro_batch=2,
        batch=32,
        dropout=0.1,
        precision="fp16",
        flags="--checkpoint-activations --initial-loss-scale 4096",
        peers=(),
    ),
}
