"""A folder of checkpoints through damage, full disks, pruning and rewinds."""

import errno
import json
import shutil
import threading
import time
from functools import partial

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megatron import UserError
from megatron.checkpoint import saver, tensor_file
from megatron.cli import main
from megatron.training import loop
from megatron.training.reports import Report
from tests.harness import assert_same_tensors, command, layout, on_ranks, record, train, train_once

RUN = "--train-iters 8 --micro-batch-size 4"
TWO = f"{RUN} {layout(dp=2)} --zero-stage 1"


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pristine")
    train(TWO, f"--save {folder} --save-interval 2 --exit-interval 6")
    return folder


@pytest.fixture
def folder(pristine, tmp_path):
    return shutil.copytree(pristine, tmp_path / "run")


def held(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("iter_*"))


def resuming(folder):
    return f"--load {folder} --save {folder}"


def flip_last_byte(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


HARMS = {
    "flipped": ("rank_00001.safetensors", flip_last_byte),
    "cut": ("rank_00001.safetensors", lambda path: path.write_bytes(path.read_bytes()[:-100])),
    "deleted": ("rank_00001.safetensors", lambda path: path.unlink()),
    "flipped table": ("slices.bin", flip_last_byte),
    "no table": ("slices.bin", lambda path: path.unlink()),
    "no manifest": ("manifest.json", lambda path: path.unlink()),
    "cut manifest": ("manifest.json", lambda path: path.write_text(path.read_text()[:500])),
    "purged": ("manifest.json", lambda path: [each.unlink() for each in path.parent.glob("*.*")]),
    "edited": ("manifest.json", lambda p: p.write_text(p.read_text().replace(": 16,", ": 8,"))),
}


@pytest.mark.parametrize(("name", "harm"), HARMS.values(), ids=HARMS)
def test_a_damaged_file_is_named_and_the_run_falls_back(folder, name, harm, capsys):
    harm(folder / "iter_0000006" / name)
    with pytest.raises(SystemExit, match=f"iter_0000006/{name} is damaged"):
        main(["inspect", str(folder)])
    assert "iter_0000004: good" in capsys.readouterr().out
    run = train(RUN, resuming(folder), "--log-level warning")
    assert run.losses == pytest.approx(train_once(RUN).losses[4:], rel=1e-5)
    assert capsys.readouterr().out.count(f"iter_0000006/{name} is damaged") == 1
    assert (held(folder), held(folder / "set-aside")) == ([2, 4, 8], [6])


def test_all_ranks_fall_back_though_one_alone_reads_the_damage(folder):
    for iteration in 4, 6:
        flip_last_byte(folder / f"iter_{iteration:07d}/rank_00001.safetensors")
    run, whole = train(TWO, resuming(folder)), train_once(TWO)
    assert run.losses == whole.losses[2:]
    assert_same_tensors(run.final, whole.final, rtol=0, atol=0)


def test_with_no_good_checkpoint_the_run_stops_and_moves_nothing(folder):
    for path in folder.glob("*/rank_00001.safetensors"):
        flip_last_byte(path)
    with pytest.raises(UserError, match=r"no good checkpoint: .*0006/rank_00001.*0002/rank_00001"):
        train(TWO, resuming(folder))
    assert held(folder) == [2, 4, 6]


@pytest.mark.parametrize("flags", ["--load {0}/iter_0000004", "--load {0} --load-iteration 4"])
def test_a_checkpoint_asked_for_by_name_has_no_substitute(folder, flags):
    flip_last_byte(folder / "iter_0000004/rank_00000.safetensors")
    with pytest.raises(UserError, match=r"iter_0000004/rank_00000\.safetensors is damaged"):
        train(RUN, flags.format(folder))


def test_a_missing_iteration_is_refused(folder, tmp_path):
    with pytest.raises(
        UserError, match=r"--load-iteration is 3, but .* holds iter_0000002, iter_0000004, "
    ):
        train(RUN, resuming(folder), "--load-iteration 3")
    with pytest.raises(UserError, match="does not exist"):
        train(RUN, resuming(tmp_path / "new"), "--load-iteration 3")


def out_of_space_on_rank_1(job, world, failures):
    def flush(file):
        nonlocal failures
        if (failures := failures - 1) >= 0:
            raise OSError(errno.ENOSPC, "No space left on device")

    def remove_slowly(path, remove=shutil.rmtree, **options):
        time.sleep(0.1)  # long enough for the launcher to stop this rank, if another has failed
        remove(path, **options)

    saver._PAUSES = 0, 0, 0
    shutil.rmtree = remove_slowly
    if world.rank == 1:
        tensor_file.flush_to_disk = flush
    return record(job, world)


@pytest.mark.parametrize("manner", ["", "--no-async-save"])
def test_a_full_disk_loses_nothing_and_a_passing_fault_is_retried(folder, manner):
    flags = TWO, resuming(folder), "--save-interval 1 --keep-last 1", manner
    with pytest.raises(UserError, match=r"3 attempts .*rank_00001\.safetensors: No space left"):
        on_ranks(partial(out_of_space_on_rank_1, failures=99), *flags)
    assert held(folder) == [2, 4, 6]
    on_ranks(partial(out_of_space_on_rank_1, failures=1), *flags)
    assert held(folder) == [8]


def test_training_goes_on_during_a_save_and_does_not_change_it(tmp_path, monkeypatch):
    later_step, header = threading.Event(), tensor_file._header

    class Releaser(Report):
        def iteration(self, record):
            if record.number == 7:
                assert not (tmp_path / "overlapped/iter_0000005").exists()
                later_step.set()

    def stored(folder):
        return [file.read_bytes() for file in folder.glob("iter_0000005/rank*")]

    train(RUN, f"--save {tmp_path}/plain --exit-interval 5")
    monkeypatch.setattr(
        tensor_file, "_header", lambda *given: later_step.wait(60) and header(*given)
    )
    flags = f"--save {tmp_path}/overlapped --save-interval 5"
    on_ranks(lambda job, world: loop.Trainer(job, world).run([Releaser()]), RUN, flags)
    assert stored(tmp_path / "overlapped") == stored(tmp_path / "plain") != []


def test_pruning_spares_milestones_and_what_is_not_ours(folder, pristine):
    (folder / "iter_0000002/notes.txt").touch()
    (folder / "iter_0000001").symlink_to(pristine / "iter_0000002")
    (folder / "plots").mkdir()
    flags = (
        "--train-iters 13 --override-lr-scheduler --save-interval 2 --keep-last 2 --keep-every 7"
    )
    train(resuming(folder), flags)
    assert held(folder) == [1, 2, 7, 12, 13]
    assert held(pristine) == [2, 4, 6] and (folder / "plots").exists()


def test_a_long_row_of_overflows_stops_the_run_with_its_checkpoints_intact(folder):
    flags = (
        "--train-iters 999 --override-lr-scheduler --fp16 --loss-scale 1e30 --micro-batch-size 8"
    )
    with pytest.raises(UserError, match="not finite for 100 iterations"):
        train(resuming(folder), flags, "--save-interval 50 --keep-last 1")
    assert held(folder) == [2, 4, 6, 50, 100]


def test_a_rewind_happens_once_and_supersedes_the_old_records(tmp_path):
    folder, metrics, board = tmp_path / "run", tmp_path / "metrics.jsonl", tmp_path / "board"
    flags = f"{RUN} {resuming(folder)} --metrics-file {metrics} --tensorboard-dir {board}"
    rewinding = "--load-iteration 2 --skip-train-iteration-range 3-3"
    for more in "--save-interval 2 --exit-interval 6", f"{rewinding} --exit-interval 5", rewinding:
        main(["pretrain", *command(flags, more)])
    assert (held(folder), held(folder / "set-aside")) == ([2, 5, 8], [4, 6])

    expected = train(RUN, "--skip-train-iteration-range 3-3").losses
    assert [json.loads(row)["loss"] for row in metrics.read_text().splitlines()] == expected
    stale = (tmp_path / "metrics.jsonl.superseded").read_text().splitlines()
    assert [json.loads(row)["iteration"] for row in stale] == [3, 4, 5, 6]
    assert [path.name for path in board.glob("restart-*")] == ["restart-1"]
    old, now = (EventAccumulator(str(path)).Reload() for path in (board, board / "restart-1"))
    for tag in "lm-loss-training/lm loss", "lm-loss-training/lm loss vs samples":
        assert [each.value for each in now.Scalars(tag)] == pytest.approx(expected[2:])
    assert [each.step for each in old.Scalars("lm-loss-training/lm loss")] == [1, 2, 3, 4, 5, 6]


def test_reading_an_earlier_checkpoint_moves_nothing(folder):
    assert train(RUN, f"--load {folder} --load-iteration 4").iterations[0].number == 5
    train(RUN, resuming(folder), "--load-iteration 2 --eval-only --eval-iters 1")
    assert held(folder) == [2, 4, 6]


@pytest.mark.parametrize("how", ["--finetune", "--no-load-optim"])
def test_a_chain_of_equal_commands_starts_afresh_only_once(how, pristine, tmp_path):
    flags = (
        f"{RUN} --load {pristine}/iter_0000002 {how} --lr-warmup-iters 4 --override-lr-scheduler"
    )
    parts = [train(flags, f"--save {tmp_path} --exit-interval 4") for _ in "ab"]
    assert parts[0].losses + parts[1].losses == train(flags).losses


def test_a_new_run_leaves_anothers_metrics_alone(tmp_path):
    for name in "ab":
        main(["pretrain", *command(RUN, resuming(tmp_path / name), f"--metrics-file {tmp_path}/m")])
    assert len((tmp_path / "m").read_text().splitlines()) == 16
