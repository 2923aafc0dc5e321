"""megatron-core trains and saves. We follow it from its first weights, and from each checkpoint."""

import json
from pathlib import Path
from typing import NamedTuple

import pytest

from megatron.config.errors import UserError
from megatron.data.indexed import write_dataset
from tests import megatron_core
from tests.harness import EOD, LATENT, LLAMA, NO_DROPOUT, assert_same_tensors, corpus, layout, train

pytestmark = pytest.mark.slow

SAVED, LAST = 4, 8
#: No row of this vocabulary is padding, which megatron-core's softmax counts and ours does not.
COMMON = f"""
    --num-layers 4 --hidden-size 32 --num-attention-heads 4 --seq-length 16
    --max-position-embeddings 16 --tokenizer-type NullTokenizer --vocab-size 102
    --make-vocab-size-divisible-by 1 --micro-batch-size 1 --global-batch-size 8 --split 90,5,5
    --train-iters {LAST} --eval-iters 0 --lr 3e-3 --min-lr 3e-4 --lr-decay-style cosine
    --lr-warmup-iters 2 --weight-decay 0.1 --clip-grad 2 --init-method-std 0.1 {NO_DROPOUT}
"""
RARER_OPTIONS = """
    --squared-relu --position-embedding-type rope --rotary-interleaved --rotary-percent 0.5
    --rotary-base 100 --qk-layernorm --disable-bias-linear --add-qkv-bias --norm-epsilon 1e-3
    --vocab-size 101 --reset-attention-mask --decoupled-lr 1e-3 --decoupled-min-lr 1e-4
    --lr-warmup-init 1e-3 --adam-beta2 0.95 --seed 7 --rotary-seq-len-interpolation-factor 2
"""
YARN = """
    --position-embedding-type yarn --rotary-base 20 --rotary-scaling-factor 4 --no-rope-freq 2
    --yarn-original-max-position-embeddings 32 --yarn-beta-fast 4 --mscale 2 --mscale-all-dim 0.5
"""
FP16 = "--fp16 --initial-loss-scale 256 --loss-scale-window 3"
ZERO = "--use-distributed-optimizer"
BUCKETS = "--overlap-grad-reduce --ddp-bucket-size 5000"
INTERLEAVED = "--num-layers-per-virtual-pipeline-stage 1"
FUSED_NORMS = "--transformer-impl transformer_engine"

PLAIN = "torch", "torch_dist"
BUCKETED = "torch", "dp_reshardable", "dp_zero_gather_scatter"
SHARDED = *BUCKETED, "fully_reshardable"

#: Relative, for losses and for gradient norms.
TOLERANCES = {"--bf16": (1e-3, 2e-2), "--fp16": (2e-4, 4e-3), "fp32": (1e-6, 1e-5)}


class Case(NamedTuple):
    #: For both.
    flags: str
    their_layout: str
    our_layout: str
    formats: tuple[str, ...]
    version: str = megatron_core.CURRENT


CASES = {
    "gpt": Case("", layout(tp=2, pp=2), f"{layout(dp=2)} {ZERO}", PLAIN),
    "gpt, buckets": Case("", f"{layout(pp=2, dp=2)} {ZERO} {BUCKETS}", layout(), BUCKETED),
    "gpt, bf16": Case("--bf16", f"{layout(pp=2)} {INTERLEAVED} {FUSED_NORMS}", layout(tp=2), PLAIN),
    "gpt, fp16": Case(FP16, f"{layout(dp=2)} {ZERO} {FUSED_NORMS}", layout(), SHARDED),
    "llama": Case(
        LLAMA,
        f"{layout(pp=2, dp=2)} {INTERLEAVED} {ZERO} {BUCKETS} {FUSED_NORMS}",
        layout(tp=2),
        BUCKETED,
    ),
    "llama, bf16": Case(f"{LLAMA} --bf16", f"{layout(tp=2, dp=2)} {ZERO}", layout(), SHARDED),
    "llama, fp16": Case(f"{LLAMA} {FP16}", layout(tp=2), layout(), PLAIN),
    "llama, version 0.13": Case(
        LLAMA,
        f"{layout(tp=2, dp=2)} {ZERO}",
        layout(pp=2),
        ("fully_sharded_model_space", "dp_zero_gather_scatter"),
        megatron_core.OLDER,
    ),
    "rarer options": Case(RARER_OPTIONS, layout(), layout(pp=2), PLAIN),
    "yarn": Case(YARN, layout(), layout(), ("torch_dist",)),
    "latent attention": Case(
        f"{LATENT.replace('--q-lora-rank 12', '')} --rope-type rope", ZERO, layout(tp=2), BUCKETED
    ),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_we_follow_its_run_and_resume_its_checkpoints(case, tmp_path, subtests):
    assert_follows_and_resumes(case, tmp_path, subtests)


def assert_follows_and_resumes(case, tmp_path, subtests):
    flags, log = pretrain(case, tmp_path)
    tolerances = TOLERANCES[next((each for each in TOLERANCES if each in flags), "fp32")]

    with subtests.test("from its first weights"):
        run = train(flags, f"--load {tmp_path}/initial --finetune --sample-order core")
        assert_follows(run, log, *tolerances)

    states = []
    for form in case.formats:
        with subtests.test(form):
            run = train(flags, f"--load {tmp_path / form}")
            assert_follows(run, log[SAVED:], *tolerances)
            # Losses in 16 bits are too coarse to show a master weight or a moment out of place.
            states.append(run.initial)
            assert_same_tensors(run.initial, states[0], rtol=0, atol=0)


def test_the_state_that_it_corrupts_while_saving_is_refused(tmp_path):
    """Version 0.16 strips the padding between buckets, then cuts as if it were still there."""
    case = Case("", f"{ZERO} {BUCKETS}", layout(), ("fully_reshardable",))
    flags, log = pretrain(case, tmp_path)
    flags += f" --load {tmp_path}/fully_reshardable"
    with pytest.raises(UserError, match=r"cannot be placed for certain.*--no-load-optim"):
        train(flags)
    assert train(flags, "--no-load-optim").losses[0] == pytest.approx(log[SAVED]["loss"], rel=1e-6)


def test_latents_that_tp_has_split_are_resumed(tmp_path):
    """Its run cannot be followed: there it fails to sum the rotary key's gradient over TP."""
    case = Case(LATENT, f"{layout(tp=2)} --sequence-parallel {ZERO}", layout(), BUCKETED)
    flags, log = pretrain(case, tmp_path)
    runs = [train(flags, f"--load {tmp_path / form}") for form in case.formats]
    for run in runs:
        assert run.losses[0] == pytest.approx(log[SAVED]["loss"], rel=1e-6)
        assert_same_tensors(run.initial, runs[0].initial, rtol=0, atol=0)


def pretrain(case, folder, saved=SAVED):
    """Run megatron-core. Returns the flags of the same run under our layout, and its log."""
    write_dataset(folder / "counting", [[*range(start, EOD + 1)] for start in range(EOD)])
    data = f"--data-path 0.7 {corpus()} 0.3 {folder}/counting --data-cache-path {folder}"
    flags = f"{COMMON} {case.flags} {data}"
    megatron_core.run(
        Path(__file__).parent / "trainer/pretrain_gpt.py",
        *f"{flags} {case.their_layout} --save {folder} --save-iteration {saved}".split(),
        *("--formats", *case.formats),
        version=case.version,
    )
    log = list(map(json.loads, (folder / "log.jsonl").read_text().splitlines()))
    return f"{flags} {case.our_layout}", log


def assert_follows(run, log, loss_tolerance, norm_tolerance):
    assert [each.number for each in run.iterations] == [row["iteration"] for row in log]
    assert run.losses == pytest.approx([row["loss"] for row in log], rel=loss_tolerance)
    assert run.norms == pytest.approx([row["grad_norm"] for row in log], rel=norm_tolerance)
    assert [each.loss_scale or 1 for each in run.iterations] == [row["loss_scale"] for row in log]
