"""Gains of 1 + w and interleaved rotary pairs export as the same function."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron.parallel.boxes import Box
from megatron.pretrained.hf.conventions import Conventional
from megatron.pretrained.hf.families import FAMILIES
from megatron.pretrained.inheritance import open_checkpoint
from megatron.pretrained.reader import OwnCheckpoint
from tests.harness import LLAMA, perturbed, train
from tests.hf.models import load
from tests.hf.test_families import TOKENS, assert_logits_are, convert, logits
from tests.plain_gpt import PlainGpt

# Large weights make attention far from uniform, so that positions matter.
RUN = """--train-iters 1 --init-method-std 0.2 --apply-layernorm-1p
    --position-embedding-type rope --rotary-interleaved"""
OLMO = "--norm-position reordered --wide-qk-layernorm"


@pytest.mark.parametrize(
    "flags",
    [LLAMA, "--rotary-percent 0.75 --squared-relu", f"{LLAMA} {OLMO}"],
    ids=["Llama", "GPT-NeoX", "OLMo 2"],
)
def test_transformers_gives_our_logits(flags, tmp_path, monkeypatch):
    monkeypatch.setattr(OwnCheckpoint, "dtype", "bfloat16")  # Shifted gains must not be so narrow.
    train(RUN, flags, f"--save {tmp_path}/ours", customize=perturbed)
    convert("--to-hf", tmp_path / "theirs", "--load", tmp_path / "ours")
    ours = logits(tmp_path / "ours")
    assert_logits_are(load(tmp_path / "theirs"), ours)
    torch.testing.assert_close(logits(tmp_path / "theirs"), ours, rtol=1e-5, atol=1e-5)


@pytest.fixture(scope="module")
def with_qk_norm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qk-norm")
    flags = "--qk-layernorm --rotary-percent 0.75 --group-query-attention --num-query-groups 2"
    train(RUN, flags, f"--save {folder}", customize=perturbed)
    return open_checkpoint(folder)


def weights_of(source):
    return {name: source.read(name, Box.whole(shape)) for name, shape in source.shapes.items()}


def test_the_norms_of_queries_and_keys_follow_their_channels(with_qk_norm):
    shared = {"groups": 2, "rotary_base": 10_000, "rotary_share": 0.75}
    before = PlainGpt(weights_of(with_qk_norm), gain_offset=1, rotary_neighbours=True, **shared)
    after = PlainGpt(weights_of(Conventional(with_qk_norm, FAMILIES["qwen3"])), **shared)
    torch.testing.assert_close(after.logits(TOKENS), before.logits(TOKENS))


@given(rows=st.lists(st.integers(0, 64), min_size=2, max_size=2, unique=True).map(sorted))
def test_a_box_may_cut_through_heads(with_qk_norm, rows):
    model, name = Conventional(with_qk_norm, FAMILIES["qwen3"]), "blocks.0.attention.qkv.weight"
    whole, box = Box.whole(model.shapes[name]), Box((rows[0], 3), (rows[1] - rows[0], 5))
    assert torch.equal(model.read(name, box), model.read(name, whole)[box.within(whole)])
