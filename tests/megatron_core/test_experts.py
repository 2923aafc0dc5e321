"""megatron-core's mixtures of experts and latent attention: their maths, and their checkpoints."""

import pytest

from megatron.cli import main
from megatron.training.loop import Trainer
from tests import megatron_core
from tests.harness import (
    LATENT,
    LLAMA,
    assert_same_tensors,
    joined,
    layout,
    on_ranks,
    record_trainer,
    train,
)
from tests.megatron_core.test_training import (
    BUCKETED,
    BUCKETS,
    FUSED_NORMS,
    INTERLEAVED,
    PLAIN,
    SAVED,
    SHARDED,
    ZERO,
    Case,
    assert_follows_and_resumes,
    pretrain,
)

pytestmark = pytest.mark.slow

#: Its experts have no fused GELU.
EXPERTS = "--num-experts 4 --moe-ffn-hidden-size 24 --no-bias-gelu-fusion"
AUX = "--moe-aux-loss-coeff 0.1"
SEQ = f"{AUX} --moe-router-load-balancing-type seq_aux_loss"
SHARED = "--moe-shared-expert-intermediate-size 16"
DEEPSEEK = """
    --num-experts 8 --moe-router-topk 4 --moe-router-score-function sigmoid
    --moe-router-num-groups 4 --moe-router-group-topk 2 --moe-router-topk-scaling-factor 2.5
    --moe-router-enable-expert-bias --moe-router-bias-update-rate 0.05
"""
DENSE_LLAMA = LLAMA.replace("--group-query-attention --num-query-groups 2", "")
GROUPED, SP = "--moe-grouped-gemm", "--sequence-parallel"
ALL_TO_ALL = "--moe-token-dispatcher-type alltoall"

#: With what only our command needs.
MATHS = {
    "aux_loss": (AUX, ""),
    "aux_loss of micro-batches": (f"{AUX} --micro-batch-size 4", "--moe-aux-loss-samples 4"),
    "seq_aux_loss": (f"{LLAMA} {SEQ} --micro-batch-size 2", ""),
    "both, and z-loss": (
        "--moe-router-load-balancing-type aux_loss seq_aux_loss --moe-aux-loss-coeff 0.1 0.3 "
        "--moe-z-loss-coeff 0.05 --micro-batch-size 2 --moe-layer-freq [0,1,1,0]",
        "--moe-aux-loss-samples 2",
    ),
    "pre-softmax": (f"{AUX} --moe-router-pre-softmax --moe-router-topk 1", ""),
    "softmax in groups": (f"{AUX} --moe-router-num-groups 2 --moe-router-group-topk 1", ""),
    "sigmoid, groups and bias": (f"{LLAMA} {DEEPSEEK} {SEQ} {SHARED}", ""),
    "gated shared expert": (f"{LLAMA} {AUX} {SHARED} --moe-shared-expert-gate", ""),
}


@pytest.mark.parametrize(("flags", "ours"), MATHS.values(), ids=MATHS)
def test_one_process_has_its_losses_and_gradients(flags, ours, tmp_path):
    flags, log = first_step_saved(flags, tmp_path)
    run = train(flags, ours, f"--load {tmp_path}/initial --finetune --sample-order core")
    assert run.losses == pytest.approx([row["loss"] for row in log], rel=1e-6)
    assert run.norms == pytest.approx([row["grad_norm"] for row in log], rel=1e-5)
    for iteration, row in zip(run.iterations, log, strict=True):
        assert_same_balancing(iteration, row)
    assert_same_tensors(run.first_gradients, their_gradients(flags, tmp_path))


def test_global_aux_loss_is_theirs_if_the_last_step_had_the_same_loads(tmp_path):
    """With one micro-batch, theirs goes by the loads of the step itself."""
    flags = f"{AUX} --moe-router-load-balancing-type global_aux_loss --micro-batch-size 8"
    flags, log = first_step_saved(flags, tmp_path)
    start = f"{flags} --load {tmp_path}/initial --finetune --sample-order core --exit-interval 1"

    def first_step(job, world, shares=()):
        trainer = Trainer(job, world)
        own = [each for layer in trainer.engine.layers for each in layer.module.buffers()]
        for buffer, values in zip(own, shares, strict=False):
            buffer.copy_(values)
        return record_trainer(trainer), own

    ((_, shares),) = on_ranks(first_step, start)
    ((run, _),) = on_ranks(lambda job, world: first_step(job, world, shares), start)
    assert_same_balancing(run.iterations[0], log[0])
    assert_same_tensors(joined([run]).first_gradients, their_gradients(flags, tmp_path))


def ep(size, etp=None):
    return f"--expert-model-parallel-size {size}" + f" --expert-tensor-parallel-size {etp}" * bool(
        etp
    )


CHECKPOINTS = {
    "sequential, biases": Case(AUX, f"{layout(pp=2, dp=2)} {ep(2)}", f"{layout(tp=2)}", PLAIN),
    "sequential, no EP": Case(
        f"{LLAMA} {AUX} {SHARED} --moe-shared-expert-gate",
        f"{layout(dp=2)} {ZERO} {FUSED_NORMS}",
        f"{layout(dp=2)} {ep(2)} {ZERO}",
        SHARDED,
    ),
    "grouped, TP and EP": Case(
        f"{LLAMA} {AUX}",
        f"{layout(tp=2, dp=2)} {ep(2)} {SP} {ZERO} {GROUPED} {FUSED_NORMS}",
        layout(pp=2),
        SHARDED,
    ),
    "grouped, ETP below TP": Case(
        f"{LLAMA} {AUX}",
        f"{layout(tp=2)} {ep(2, 1)} {SP} {ZERO} {GROUPED} {FUSED_NORMS} {ALL_TO_ALL}",
        layout(),
        BUCKETED,
    ),
    "grouped, biases, chunks without experts": Case(
        f"{AUX} --moe-layer-freq [0,1,1,1] --no-bias-dropout-fusion",
        f"{layout(pp=2, dp=2)} {ep(2)} {INTERLEAVED} {ZERO} {BUCKETS} {GROUPED} {FUSED_NORMS}",
        layout(),
        BUCKETED,
    ),
    "a stage without experts": Case(
        f"{AUX} --moe-layer-freq [0,0,1,1]",
        f"{layout(pp=2, dp=2)} {ep(2)}",
        layout(),
        PLAIN,
    ),
    "the old GroupedMLP": Case(
        f"{LLAMA} {AUX} --bf16 --moe-router-dtype fp32",
        f"{layout(tp=2, dp=2)} {ep(2)} {SP} {ZERO} {GROUPED}",
        layout(),
        SHARDED,
    ),
    "version 0.13": Case(
        f"{LLAMA} {AUX}",
        f"{layout(dp=2)} {ep(2)} {ZERO}",
        layout(),
        ("fully_sharded_model_space", "dp_zero_gather_scatter"),
        megatron_core.OLDER,
    ),
    "DeepSeek": Case(
        f"{DENSE_LLAMA} {LATENT} {DEEPSEEK} {SEQ} {SHARED} --moe-layer-freq [0,1,1,1] "
        "--rotary-scaling-factor 4 --mscale-all-dim 1",
        f"{layout(tp=2, dp=2)} {ep(2)} {SP} {ZERO} {GROUPED} {FUSED_NORMS}",
        f"{layout(tp=2)} {ep(2, 1)}",
        SHARDED,
    ),
}


@pytest.mark.parametrize("case", CHECKPOINTS.values(), ids=CHECKPOINTS)
def test_we_follow_its_run_and_resume_its_checkpoints(case, tmp_path, subtests):
    assert_follows_and_resumes(case._replace(flags=f"{EXPERTS} {case.flags}"), tmp_path, subtests)


def test_its_mixture_is_inspected_and_converted_with_the_expert_bias(tmp_path, capsys):
    flags = f"{EXPERTS} {DENSE_LLAMA} {LATENT} {DEEPSEEK} {SHARED}"
    flags, log = pretrain(Case(flags, f"{layout(dp=2)} {ep(2)}", "", ("torch_dist",)), tmp_path)
    theirs, ours = tmp_path / "torch_dist", tmp_path / "ours"
    main(["inspect", str(theirs)])
    said = capsys.readouterr().out
    assert "EP 2" in said and "--num-experts 8" in said and "masters and Adam's moments" in said
    main(["convert", "--load", str(theirs), "--save", str(ours), "--vocab-size", "102"])
    start = f"{flags} --finetune --exit-interval 1 --load"
    assert train(start, ours).losses == train(start, theirs).losses
    assert train(flags, f"--load {theirs}").losses[0] == pytest.approx(log[SAVED]["loss"], rel=1e-6)


def first_step_saved(flags, folder):
    """Without clipping or a first beta, Adam's first moment is the last step's gradient."""
    flags = f"{EXPERTS} {flags} --clip-grad 1e9 --adam-beta1 0"
    # In one process, its sequential experts cannot add their biases.
    layers = "" if "--disable-bias-linear" in flags else f"{GROUPED} {FUSED_NORMS}"
    return pretrain(
        Case(flags, f"{layers} --no-bias-dropout-fusion", "", ("torch",)), folder, saved=1
    )


def their_gradients(flags, folder):
    return train(flags, f"--load {folder}/torch --exit-interval 2").initial["exp_avg"]


def assert_same_balancing(iteration, row):
    ours = {name: value for name, value in iteration.metrics.items() if name.endswith("_loss")}
    assert ours and ours == pytest.approx(row["balancing"], rel=1e-5)
