import math

import pytest
import torch

from megatron.kernels import Dropout, random_key
from megatron.kernels.philox import keep_mask, philox
from tests.kernels.compare import assert_rounded

KEY = random_key(1234, "weight")

# Key, counter and output of philox4x32-10, from `kat_vectors` in the Random123 library.
KNOWN_ANSWERS = [
    ((0, 0), (0, 0, 0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
    ((0xFFFFFFFF,) * 2, (0xFFFFFFFF,) * 4, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
    (
        (0xA4093822, 0x299F31D0),
        (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
        (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
    ),
]


def normals(backend, rows, columns, first_index, row_stride, dtype=torch.float32):
    kernels, device = backend
    out = torch.empty(rows, columns, dtype=dtype, device=device)
    kernels.fill_normal(out, KEY, 0.5, first_index, row_stride)
    return out


@pytest.mark.parametrize(("key", "counter", "words"), KNOWN_ANSWERS)
def test_known_answers(key, counter, words):
    assert philox(key[0] | key[1] << 32, *torch.tensor(counter)).tolist() == list(words)


def test_a_mask_reads_the_documented_counter():
    dropout = Dropout(0.5, KEY, first_sample=7)
    mask = keep_mask(dropout, torch.empty(2, 3, 4, 30), first_head=5, first_row=11)
    for column in range(30):
        words = philox(KEY, *torch.tensor([column // 4, 11 + 3, 5 + 2, 7 + 1]))
        assert mask[1, 2, 3, column] == (words[column % 4] >= 2**31)


def test_a_mask_drops_its_share():
    mask = keep_mask(Dropout(0.1, KEY, 0), torch.empty(2, 2, 100, 250))
    assert mask.float().mean() == pytest.approx(0.9, abs=0.004)


@pytest.mark.parametrize("first_index", [0, 2**34 - 1001])
def test_normals_are_box_muller_of_the_stream(backend, dtype, first_index):
    index = first_index + 1500 * torch.arange(3).unsqueeze(1) + torch.arange(1101)
    words = philox(KEY, index // 4, index // 2**34, torch.tensor(0), torch.tensor(0))
    uniform = ((words // 512).double() + 0.5) / 2**23
    pair = (index % 4 // 2 * 2).unsqueeze(-1)
    radius = (-2 * uniform.gather(-1, pair).log()).sqrt().squeeze(-1)
    angle = 2 * math.pi * uniform.gather(-1, pair + 1).squeeze(-1)
    expected = 0.5 * radius * (angle - index % 2 * math.pi / 2).cos()
    assert_rounded(normals(backend, 3, 1101, first_index, 1500, dtype), expected)


def test_normals_are_normal(backend):
    values = normals(backend, 1, 50_000, 0, 0).flatten().cpu().sort().values / 0.5
    distance = (torch.special.ndtr(values) - torch.linspace(0, 1, 50_000)).abs().max()
    assert distance < 1.63 / math.sqrt(50_000)  # Kolmogorov and Smirnov's test, at 1%.


@pytest.mark.parametrize(("first", "columns"), [(0, 1), (1, 2), (2, 33), (7, 1030)])
def test_a_slice_draws_the_bits_of_the_whole(backend, first, columns):
    whole = normals(backend, 5, 1101, 0, 1101)
    part = normals(backend, 3, columns, 2 * 1101 + first, 1101)
    assert torch.equal(part, whole[2:, first : first + columns])
