import weakref

import pytest
import torch

from megatron.model.remake import remade_in_backward


@pytest.mark.parametrize("wanted", [True, False])
def test_the_tensor_is_freed_and_the_gradients_are_the_same(wanted):
    torch.manual_seed(0)
    x, weight = (torch.randn(4, 4, requires_grad=True) for _ in range(2))
    expected = torch.autograd.grad((x.sin() @ weight).exp().sum(), (x, weight))

    with remade_in_backward(made := x.sin(), x.sin, wanted):
        loss = (made @ weight).exp().sum()
    storage = weakref.ref(made.untyped_storage())
    del made
    assert (storage() is None) == wanted
    torch.testing.assert_close(torch.autograd.grad(loss, (x, weight)), expected, rtol=0, atol=0)
