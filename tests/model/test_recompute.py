import weakref

import pytest
import torch

from megatron.config import parallel
from megatron.model.recompute import recompute_output
from tests.harness import assert_same_tensors, train


@pytest.mark.parametrize("wanted", [True, False])
def test_the_tensor_is_freed_and_the_gradients_are_the_same(wanted):
    torch.manual_seed(0)
    x, weight = (torch.randn(4, 4, requires_grad=True) for _ in range(2))
    expected = torch.autograd.grad((x.sin() @ weight).exp().sum(), (x, weight))

    with recompute_output(made := x.sin(), x.sin, wanted):
        loss = (made @ weight).exp().sum()
    storage = weakref.ref(made.untyped_storage())
    del made
    assert (storage() is None) == wanted
    torch.testing.assert_close(torch.autograd.grad(loss, (x, weight)), expected, rtol=0, atol=0)


def test_a_wide_model_trains_to_the_same_bits_without_it(monkeypatch):
    flags = "--hidden-size 512 --num-layers 1 --train-iters 2"
    remade = train(flags)
    monkeypatch.setattr(parallel, "_LEAST_HIDDEN_TO_RECOMPUTE", 513)
    assert_same_tensors(remade.final, train(flags).final, rtol=0, atol=0)
