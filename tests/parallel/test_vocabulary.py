"""The cross-entropy over a vocabulary that is split among ranks."""

import pytest
import torch
import torch.nn.functional as F

from megatron.parallel.placement import Placement
from megatron.parallel.vocabulary import cross_entropy
from tests.harness import layout, on_ranks

PADDED, Z_LOSS, CAP = 24, 0.05, 2.5


def check_capped_loss(job, world):
    """Of two ranks, the second has some padding, and then nothing else."""
    for size in 19, 11:
        torch.manual_seed(size)
        whole, targets = 3 * torch.randn(2, 9, PADDED), torch.randint(size, (2, 9))
        grad, leaf = torch.randn(2, 9), whole.double().requires_grad_()
        capped = CAP * torch.tanh(leaf[..., :size] / CAP)
        expected = F.cross_entropy(capped.mT, targets, reduction="none")
        expected = expected + Z_LOSS * capped.logsumexp(-1) ** 2
        expected.backward(grad.double())

        vocabulary = Placement.sharded((size, 8), 0, world.tp_group, PADDED)
        own = list(world.tp_group.share(PADDED))
        logits = whole[..., own].requires_grad_()
        losses = cross_entropy(logits * 1, targets, vocabulary, world.tp_group, Z_LOSS, CAP)
        losses.backward(grad)
        torch.testing.assert_close(losses, expected.float())
        torch.testing.assert_close(logits.grad, leaf.grad[..., own].float())


@pytest.mark.parametrize("tp", [1, 2])
def test_a_soft_cap_composes_with_the_z_loss_and_padding(tp):
    on_ranks(check_capped_loss, "--train-iters 1", layout(tp=tp))
