"""What is run: each case is rank 0 of a job, at full size."""

from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.training.contenders import flags_of
from benchmarks.training.scenarios import GPU

GPT2 = replace(GPU["gpt2"], micro_batch=16, batch=64, dropout=0.1)
#: The rows that are decoded, and the tokens that each already has.
ROWS, CONTEXT = 16, 2048

_COMMON = "--mock-data --lr 1e-4 --bf16 --eval-iters 0 --hidden-dropout 0 --attention-dropout 0"
_LLAMA = f"""
    {_COMMON} --num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32
    --group-query-attention --num-query-groups 8 --swiglu --normalization RMSNorm
    --disable-bias-linear --untie-embeddings-and-output-weights --position-embedding-type rope
    --vocab-size 128256 --seq-length 4096 --micro-batch-size 2 --global-batch-size 4
"""
_TP8 = "--tensor-model-parallel-size 8 --sequence-parallel"
#: examples/slurm/gpt_175b.sbatch, at the start of its batch's ramp.
_GPT3 = f"""
    {_COMMON} {_TP8} --pipeline-model-parallel-size 8 --num-layers-per-virtual-pipeline-stage 4
    --num-layers 96 --hidden-size 12288 --num-attention-heads 96 --vocab-size 50257
    --seq-length 2048 --max-position-embeddings 2048 --micro-batch-size 1 --global-batch-size 192
"""


@dataclass(frozen=True)
class Case:
    title: str
    #: What a time is given for: "step", "block" (with one micro-batch) or "token".
    unit: str
    #: None stands for `GPT2`, which plain PyTorch trains too.
    flags: str | None = None
    ranks: int = 1
    allows_graphs: bool = True
    #: Steps or tokens.
    turn: int = 2

    def words(self, data: Path) -> list[str]:
        own = self.flags.split() if self.flags else flags_of(replace(GPT2, data=data))
        return [*own, "--train-iters", "2000", "--log-level", "error"]


_175B = Case("GPT-3 175B, rank 0 of 512", "block", _GPT3, ranks=512, turn=1)
_8B = Case("Llama-8B, TP 8", "block", f"{_LLAMA} {_TP8}", ranks=8)
CASES = {
    "gpt2": Case("GPT-2 124M without graphs", "step", allows_graphs=False, turn=4),
    "gpt2-graphs": Case("GPT-2 124M with graphs", "step", turn=4),
    "175b": replace(_175B, title=f"{_175B.title}, without graphs", allows_graphs=False),
    "175b-graphs": _175B,
    "8b-tp8": replace(_8B, title=f"{_8B.title}, without graphs", allows_graphs=False),
    "8b-tp8-graphs": _8B,
    "decode": Case(f"Llama-8B, decoding {ROWS} rows at {CONTEXT:,}", "token", _LLAMA, turn=32),
}
