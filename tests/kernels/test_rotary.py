import pytest
import torch

from megatron.kernels import rotary, rotary_tables
from tests.kernels.compare import assert_same_function, randn

VIEWS = {
    "contiguous": lambda x: x,
    "sliced": lambda x: x[:, :, 1::2],
    "channels_apart": lambda x: x.mT.contiguous().mT,
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize(("channels", "turned"), [(2, 2), (64, 64), (45, 38)])
def test_rotary_is_a_complex_product(device, dtype, view, channels, turned):
    positions, pairs = 13, turned // 2
    cos, sin = rotary_tables(positions, turned, 10000.0, device)

    def oracle(x):
        x = VIEWS[view](x)
        frequency = 10000 ** (-torch.arange(pairs, dtype=torch.float64) / pairs)
        angle = torch.arange(positions).view(-1, 1, 1) * frequency
        z = torch.complex(x[..., :pairs], x[..., pairs:turned]) * (1j * angle).exp()
        return torch.cat([z.real, z.imag, x[..., turned:]], -1)

    x = randn(2, positions, 5, channels, dtype=dtype, device=device)
    assert_same_function(lambda x: rotary(VIEWS[view](x), cos, sin), oracle, x)
