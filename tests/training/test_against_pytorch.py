"""One process equals plain PyTorch. Every other test of a layout rests on that."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from megatron.config.flags.command_line import read_request
from megatron.data.indexed import write_dataset
from megatron.pipeline import loss
from megatron.training.replay import Replay
from tests.harness import (
    EOD,
    LATENT,
    LLAMA,
    NO_DROPOUT,
    assert_same_tensors,
    command,
    layout,
    perturbed,
    train,
)
from tests.plain_gpt import PlainGpt, train_plainly

# Large weights make attention far from uniform, so that positions and masks matter.
BASE = f"{NO_DROPOUT} --train-iters 3 --init-method-std 0.2"
NEIGHBOURS = {"rotary_base": 10_000, "rotary_neighbours": True}
ARCHITECTURES = {
    "gpt": ("", {}),
    "llama": (
        LLAMA,
        {"rms": True, "gated": True, "activation": F.silu, "groups": 2, "rotary_base": 10_000},
    ),
    "QK-norm": ("--qk-layernorm", {}),
    "QK-norm in llama": (
        f"{LLAMA} --qk-layernorm",
        {"rms": True, "gated": True, "activation": F.silu, "groups": 2, "rotary_base": 10_000},
    ),
    "windows": ("--window-size 4,0 --window-attn-skip-freq 3", {"windows": (5, 5, None, 5)}),
    "windows in documents, by softmax": (
        "--window-size 2,0 --window-attn-skip-freq [0,1]*2 --reset-attention-mask "
        "--attention-backend softmax",
        {"windows": (None, 3, None, 3), "reset_attention": True},
    ),
    "bloom": (
        "--position-embedding-type alibi --embed-layernorm --num-attention-heads 6 --kv-channels 6",
        {"heads": 6, "groups": 6, "slopes": [2**-2, 2**-4, 2**-6, 2**-8, 2**-1, 2**-3]},
    ),
    "partial rotary, erf, post-norm skip": (
        "--position-embedding-type rotary --rotary-percent 0.5 --rotary-base 50 "
        "--no-bias-gelu-fusion --apply-residual-connection-post-layernorm --layernorm-epsilon 0.1",
        {
            "rotary_base": 50,
            "rotary_share": 0.5,
            "activation": F.gelu,
            "skip_from_norm": True,
            "eps": 0.1,
        },
    ),
    "1p, squared ReLU, neighbours, z-loss": (
        "--apply-layernorm-1p --embed-layernorm --qk-layernorm --squared-relu "
        "--position-embedding-type rope --rotary-interleaved --rotary-percent 0.75 "
        "--z-loss-strength 0.05 --eod-mask-loss",
        {
            "gain_offset": 1,
            "activation": lambda x: F.relu(x) ** 2,
            "rotary_base": 10_000,
            "rotary_share": 0.75,
            "rotary_neighbours": True,
            "z_loss": 0.05,
            "mask_eod": True,
        },
    ),
    "sandwich with biases, caps, scales": (
        "--norm-position sandwich --scale-embeddings --softmax-scale 0.5 --attention-soft-cap 1.5 "
        "--logit-soft-cap 2 --z-loss-strength 0.05 --glu-activation geglu_tanh",
        {
            "norm_position": "sandwich",
            "embedding_scale": 32**0.5,
            "score_scale": 0.5,
            "score_cap": 1.5,
            "logit_cap": 2,
            "z_loss": 0.05,
            "gated": True,
        },
    ),
    "reordered, wide LayerNorm under TP, NoPE": (
        "--norm-position reordered --wide-qk-layernorm --apply-layernorm-1p "
        f"--position-embedding-type rope --no-rope-freq 3 {layout(tp=2)}",
        {"norm_position": "reordered", "gain_offset": 1, "rotary_base": 10_000, "unrotated": (2,)},
    ),
    "latent, in documents": (
        f"{LATENT} --reset-attention-mask",
        {"plain_channels": 8, "reset_attention": True, **NEIGHBOURS},
    ),
    "latent, wide values, no norms, no latent for queries": (
        "--multi-latent-attention --position-embedding-type none --kv-lora-rank 6 --qk-head-dim 3 "
        "--qk-pos-emb-head-dim 4 --v-head-dim 8 --sequence-parallel",
        {"plain_channels": 3, **NEIGHBOURS},
    ),
    "post-norm, projections": (
        "--norm-position post --embedding-size 40 --untie-embeddings-and-output-weights",
        {"norm_position": "post"},
    ),
    "documents, geglu": (
        "--eod-mask-loss --reset-position-ids --reset-attention-mask --glu-activation geglu",
        {
            "mask_eod": True,
            "reset_positions": True,
            "reset_attention": True,
            "gated": True,
            "activation": F.gelu,
        },
    ),
    "no positions, reglu, only a qkv bias": (
        "--position-embedding-type none --glu-activation reglu --disable-bias-linear "
        "--add-qkv-bias",
        {"gated": True, "activation": F.relu},
    ),
    "documents by softmax, liglu": (
        "--reset-attention-mask --attention-backend softmax --glu-activation liglu",
        {"reset_attention": True, "gated": True, "activation": lambda x: x},
    ),
}


def batches_of(flags):
    replay = Replay.open(read_request(command(flags), {}))
    return [replay.batch(number + 1) for number in range(replay.batch_schedule.last_iteration)]


def check_against_pytorch(flags, **plain):
    run = train(flags, customize=perturbed)
    losses, norms, gradients, weights = train_plainly(
        run.initial["weight"], batches_of(flags), **plain
    )
    assert run.losses == pytest.approx(losses, rel=1e-5)
    assert run.norms == pytest.approx(norms, rel=1e-5)
    assert_same_tensors(run.first_gradients, gradients)
    return run, weights


@pytest.mark.parametrize("ranks", [layout(), layout(tp=2, pp=2)], ids=["alone", "tp2-pp2"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_architecture(name, ranks):
    flags, plain = ARCHITECTURES[name]
    check_against_pytorch(f"{BASE} {flags} {ranks}", **plain)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_architecture_with_all_but_its_linears_recomputed(name):
    flags, plain = ARCHITECTURES[name]
    check_against_pytorch(f"{BASE} {flags} --recompute-granularity selective", **plain)


def test_selective_recomputation_with_every_other_saving():
    savings = "--recompute-activations --sequence-parallel --zero-stage 3 --pipeline-schedule zb-v"
    check_against_pytorch(f"{BASE} {layout(2, 2, 2)} {savings}")


def test_flags_decide_which_weights_exist():
    def of_first_block(flags):
        names = train("--train-iters 0", flags).initial["weight"]
        return {name for name in names if not name.startswith(("blocks.1", "blocks.2", "blocks.3"))}

    gpt, llama = of_first_block(""), of_first_block(LLAMA)
    assert llama - gpt == {"head.words"}
    assert gpt - llama == {"embedding.positions", *(name for name in gpt if name.endswith("bias"))}
    assert of_first_block(f"{LLAMA} --add-qkv-bias") - llama == {"blocks.0.attention.qkv.bias"}
    assert of_first_block("--embed-layernorm") - gpt == {
        "embedding.norm.weight",
        "embedding.norm.bias",
    }


def test_initial_weights_have_the_stated_distribution():
    weights = train("--train-iters 0 --hidden-size 128 --init-method-std 0.1").initial["weight"]
    for name, weight in weights.items():
        if weight.ndim == 1:
            assert (weight == name.endswith("weight")).all(), name
        else:
            writes_residual = name.endswith(("output.weight", "down.weight"))
            assert weight.std() == pytest.approx(0.1 / 8**0.5 if writes_residual else 0.1, rel=0.05)
    assert not torch.equal(weights["blocks.0.mlp.up.weight"], weights["blocks.1.mlp.up.weight"])


def test_gains_of_one_plus_the_weight_start_at_one_too():
    flags = "--train-iters 0 --apply-layernorm-1p --qk-layernorm --embed-layernorm"
    weights = train(flags).initial["weight"]
    gains = [weight for name, weight in weights.items() if name.endswith("norm.weight")]
    assert len(gains) == 4 * 4 + 2 and not torch.cat(gains).any()


def test_twenty_steps_of_adamw_with_clipping():
    # A larger epsilon keeps Adam from blowing up the rounding in gradients that should be zero.
    flags = f"{NO_DROPOUT} --train-iters 20 --adam-beta2 0.95 --adam-eps 1e-6 --weight-decay 0.3"
    adamw = partial(torch.optim.AdamW, lr=1e-3, betas=(0.9, 0.95), eps=1e-6)
    run, weights = check_against_pytorch(flags, make_optimizer=adamw, decay=0.3)
    assert min(run.norms) > 0.5 and run.losses[-1] < run.losses[0] - 0.3
    assert_same_tensors(run.final["weight"], weights, atol=1e-5)


def test_sgd_shows_the_clipped_gradient_itself():
    """Pitfall: grad norm accounting. Adam would hide a wrong factor."""
    flags = f"{BASE} --optimizer sgd --sgd-momentum 0.8 --lr 0.1 {layout(2, 2, 2)}"
    sgd = partial(torch.optim.SGD, lr=0.1, momentum=0.8)
    run, weights = check_against_pytorch(flags, make_optimizer=sgd)
    assert_same_tensors(run.final["weight"], weights)


def test_the_head_in_pieces_equals_the_head_at_once(monkeypatch):
    monkeypatch.setitem(loss.TOKENS_AT_ONCE, "cpu", 5)
    check_against_pytorch(f"{BASE} --eod-mask-loss", mask_eod=True)


@pytest.mark.parametrize(
    "flags",
    [
        f"--num-layers 5 {layout(pp=2)}",
        f"--make-vocab-size-divisible-by 128 {layout(tp=2)}",
        f"--pad-vocab-size-to 104 {layout(tp=4)}",
    ],
    ids=["5 layers on 2 stages", "a shard of only padding", "101 tokens on 4 ranks"],
)
def test_uneven_splits(flags):
    """Pitfall: uneven split."""
    run, _ = check_against_pytorch(f"{BASE} {flags}")
    layers = 5 if "--num-layers" in flags else 4
    parameters = sum(weight.numel() for weight in run.initial["weight"].values())
    assert parameters == layers * (12 * 32**2 + 13 * 32) + (101 + 16 + 2) * 32


@pytest.mark.parametrize(
    "flags",
    ["--micro-batch-size 1", layout(dp=2), f"--micro-batch-size 4 {layout(pp=2)}"],
    ids=["alone", "dp2", "pp2"],
)
def test_the_loss_is_a_mean_over_the_tokens_of_the_global_batch(flags, tmp_path):
    """Pitfall: loss normalisation. Samples have 0, 1, 3 and 16 targets."""
    samples = [[*range(count), *[EOD] * (16 - count)] for count in (0, 1, 3, 16)] * 2
    write_dataset(tmp_path / "uneven", [[*sum(samples, []), 0]])  # noqa: RUF017
    data = f"--train-data-path {tmp_path}/uneven --valid-data-path {tmp_path}/uneven"
    flags = f"{BASE} {flags} {data} --eod-mask-loss --train-iters 1 --eval-iters 1"
    run, _ = check_against_pytorch(flags, mask_eod=True)
    (batch,) = batches_of(flags)
    assert sorted((batch[:, :-1] != EOD).sum(1)) == [0, 0, 1, 1, 3, 3, 16, 16]
    expected = PlainGpt(run.final["weight"], mask_eod=True).loss(torch.tensor(batch))
    assert run.evaluations[0].loss == pytest.approx(expected.item(), rel=1e-5)


def test_a_batch_without_targets_is_no_nan(tmp_path):
    write_dataset(tmp_path / "ends", [[EOD] * 200])
    run = train(f"--train-data-path {tmp_path}/ends --eod-mask-loss --train-iters 1")
    assert (run.losses, run.norms) == ([0], [0])
