"""Dropout masks, and what a token may see."""

import itertools

import pytest
import torch

from megatron import kernels
from megatron.engine.engine import Engine
from megatron.kernels.philox import keep_mask
from megatron.training.batches import BatchReader
from megatron.training.loop import Trainer
from tests.harness import EOD, NO_DROPOUT, layout, on_ranks


def masks_drawn(job, world):
    """Each [row, column] mask of a step, by where it is used."""
    masks, attention, add = (
        {"attention": [], "hidden": []},
        kernels.self_attention,
        kernels.bias_dropout_add,
    )

    def spy_on_attention(qkv, heads, scores, *others):
        like = torch.empty(len(qkv), heads.groups * heads.sharing, 16, 16)
        masks["attention"] += (
            keep_mask(scores.dropout, like, scores.first_head).flatten(0, 1).tolist()
        )
        return attention(qkv, heads, scores, *others)

    def spy_on_add(x, bias, residual, dropout):
        masks["hidden"] += (add(torch.ones_like(x), None, None, dropout) != 0).tolist()
        return add(x, bias, residual, dropout)

    kernels.self_attention, kernels.bias_dropout_add = spy_on_attention, spy_on_add

    def spy_on_add_norm(x, bias, residual, dropout, *norm, **options):
        spy_on_add(x, bias, residual, dropout)
        return add_norm(x, bias, residual, dropout, *norm, **options)

    add_norm, kernels.bias_dropout_add_norm = kernels.bias_dropout_add_norm, spy_on_add_norm
    Trainer(job, world).run()
    return masks


def test_replicated_activations_share_masks_and_nothing_else_does():
    """Pitfall: RNG coupling."""
    flags = f"--train-iters 2 --hidden-dropout 0.3 --attention-dropout 0.3 {layout(tp=2)}"
    first, second = on_ranks(masks_drawn, flags)
    assert first["hidden"] == second["hidden"]
    hidden, attention = first["hidden"], first["attention"] + second["attention"]
    samples, layers, heads = 16, 4, 4
    for masks, count in (hidden, samples * (2 * layers + 1)), (attention, samples * layers * heads):
        assert len(set(map(str, masks))) == len(masks) == count
        assert torch.tensor(masks).float().mean() == pytest.approx(0.7, abs=0.01)


def losses_of_document_b(job, world):
    """After document A, after another A, and alone."""
    engine, reader = Engine(job.engines[0], world), BatchReader(job.config, EOD, world)
    b, losses = [*range(10, 20)], []
    for a in [1, 2, 3, 4, 5, 6, EOD], [6, 6, 9, 9, 1, 1, EOD], []:
        (batch,) = reader._micro_batches(torch.tensor([[a + b]]), range(1))
        batch.loss_mask[:, : len(a)] = 0
        losses.append(engine.evaluate([[batch]]))
    return losses


@pytest.mark.parametrize(
    ("backend", "positions"),
    list(itertools.product(["auto", "softmax"], ["absolute", "rotary", "alibi"])),
)
def test_a_document_does_not_see_the_one_before(backend, positions):
    """Pitfall: option silently ignored."""
    flags = f"""
        --train-iters 1 {NO_DROPOUT} --init-method-std 0.3 --micro-batch-size 1
        --reset-position-ids --attention-backend {backend} --position-embedding-type {positions}
    """
    packed, altered, alone = on_ranks(
        losses_of_document_b, flags, "--reset-attention-mask", layout(2, 2)
    )[0]
    assert packed == altered == pytest.approx(alone, rel=1e-5)
    packed, altered, _ = on_ranks(losses_of_document_b, flags)[0]
    assert packed != pytest.approx(altered, rel=1e-3)
