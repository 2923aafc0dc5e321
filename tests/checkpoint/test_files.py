"""A run never takes a foreign, missing or damaged checkpoint for a fresh start."""

import json
import os
import shutil
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron import UserError
from megatron.checkpoint import save
from megatron.checkpoint.load import Checkpoint
from megatron.checkpoint.manifest import Manifest
from megatron.data import nodes
from megatron.data.tokenizer import NullTokenizer
from megatron.parallel.boxes import Box
from megatron.parallel.group import Group
from megatron.parallel.placement import Shard
from megatron.training import loop
from tests.harness import ROOT, layout, on_ranks, train

RUN = "--train-iters 4"


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pristine")
    train(RUN, layout(dp=2), f"--save {folder} --exit-interval 2")
    return folder


@pytest.fixture
def folder(pristine, tmp_path):
    return shutil.copytree(pristine, tmp_path / "run")


@pytest.mark.parametrize("flag", ["--save", "--load"])
@pytest.mark.parametrize(
    ("path", "maker"),
    [
        ("model.safetensors", "Hugging Face"),
        ("step-10/__0_0.distcp", "torch.distributed.checkpoint"),
        ("ckpt.pt", "PyTorch"),
    ],
)
def test_another_frameworks_checkpoint_is_refused_by_name(flag, path, maker, tmp_path):
    (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / path).write_text("theirs")
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(UserError, match=f"{flag} .* holds a {maker} checkpoint"):
        train(RUN, f"--save {tmp_path} {flag} {tmp_path}")
    assert sorted(tmp_path.rglob("*")) == before


def test_only_a_folder_that_is_also_saved_to_may_be_empty(tmp_path):
    with pytest.raises(UserError, match="does not exist"):
        train(RUN, f"--load {tmp_path}/typo --save {tmp_path}/new")
    with pytest.raises(UserError, match="holds no checkpoint"):
        train(RUN, f"--load {tmp_path}")
    assert len(train(RUN, f"--load {tmp_path}/new/ --save {tmp_path}/new").iterations) == 4


def test_a_fresh_run_does_not_save_among_another_runs_checkpoints(folder):
    with pytest.raises(UserError, match="already holds iteration 2"):
        train(RUN, f"--save {folder}")


def test_nor_does_one_that_resumes_from_elsewhere(folder, pristine):
    with pytest.raises(UserError, match="which this run does not continue"):
        train(RUN, f"--save {folder} --load {pristine}")


def each_in_a_folder_of_its_own(job, world, root):
    (root / str(world.rank)).mkdir()
    os.chdir(root / str(world.rank))
    nodes._LONGEST_LAG = 0
    loop.train(job, world)


def test_a_save_folder_that_is_not_shared_is_found_before_the_first_step(tmp_path):
    work = partial(each_in_a_folder_of_its_own, root=tmp_path)
    with pytest.raises(UserError, match="rank 1 does not see rank 0's --save"):
        on_ranks(work, "--train-iters 1000000", layout(dp=2), "--save not-shared")


def test_two_live_jobs_cannot_share_a_folder(tmp_path):
    with save.claimed(tmp_path, Group()):
        with pytest.raises(UserError, match="another job is saving"):
            on_ranks(loop.train, RUN, f"--save {tmp_path}")
        assert not list(tmp_path.glob("iter*"))
    on_ranks(loop.train, RUN, f"--save {tmp_path}")


def test_slices_must_cover_every_tensor(folder):
    path = folder / "iter_0000002/manifest.json"
    manifest = Manifest.read(path)
    manifest.tensors["embedding.words"].kinds["exp_avg"].pop()
    path.write_bytes(manifest.to_bytes())
    with pytest.raises(UserError, match=r"do not cover the exp_avg of embedding\.words"):
        Checkpoint(path.parent).check_values()


def test_a_newer_format_asks_for_an_upgrade(folder):
    path = folder / "iter_0000002/manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 99}))
    with pytest.raises(UserError, match="Upgrade"):
        Checkpoint(path.parent)


def test_files_are_as_readable_as_any_other(folder):
    assert len({path.stat().st_mode for path in folder.rglob("*.*")}) == 1


def cut_up(tensor, data):
    """As TP and ZeRO do: columns into equal boxes, and each box at random flat places."""
    rows, columns = tensor.shape
    width = data.draw(st.sampled_from([w for w in range(1, columns + 1) if columns % w == 0]))
    for shard in (Box((0, first), (rows, width)) for first in range(0, columns, width)):
        cuts = sorted(data.draw(st.lists(st.integers(0, shard.volume), max_size=3)))
        for start, stop in zip([0, *cuts], [*cuts, shard.volume], strict=True):
            for box in shard.cut(start, stop):
                values = tensor[box.within(Box.whole(tensor.shape))].clone()
                yield "weight", Shard("w", tuple(tensor.shape), box, values)


@given(rows=st.integers(1, 6), columns=st.integers(1, 6), data=st.data())
def test_any_cut_loads_any_other(tmp_path_factory, rows, columns, data):
    tensor, path = torch.randn(rows, columns), tmp_path_factory.mktemp("cut") / "iter_0000001"
    save.save_checkpoint(path, list(cut_up(tensor, data)), {}, NullTokenizer(2), Group())
    shards = list(cut_up(torch.zeros_like(tensor), data))
    Checkpoint(path).fill(shards)
    for _, shard in shards:
        assert torch.equal(shard.values, tensor[shard.box.within(Box.whole(tensor.shape))])


def test_the_first_format_still_resumes_with_the_loss_that_it_led_to():
    """tests/checkpoint/format_1 is kept as that release wrote it. Never make it anew."""
    stored = ROOT / "tests/checkpoint/format_1"
    flags = (stored / "flags.txt").read_text().replace("FOLDER", str(stored))
    expected = json.loads((stored / "losses.json").read_text())
    assert train(flags, f"--load {stored}").losses == pytest.approx(expected, rel=1e-5)
