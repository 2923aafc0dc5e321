"""A run that Megatron saved goes on as it would have, and shares their folder without harm."""

import json
import shutil
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from megatron import UserError
from megatron.checkpoint.folder import own_checkpoints
from megatron.cli import main
from megatron.config.data import DataConfig
from megatron.config.flags.command_line import read_request
from megatron.data.indexed import write_dataset
from megatron.optim.loss_scale import LossScale
from megatron.parallel.boxes import Box
from megatron.pretrained.inheritance import open_pretrained
from megatron.training.job import prepare
from megatron.training.replay import Replay
from megatron.training.takeover import _located
from tests.foreign.writers import Saved, write_deepspeed, write_legacy, write_torch_dist
from tests.harness import NO_DROPOUT, command, corpus, layout, train, train_once

RUN = f"""
    --num-layers 2 --train-iters 6 --lr-decay-style cosine --lr-warmup-iters 1 --eval-iters 1
    --eval-interval 2 --make-vocab-size-divisible-by 8 {NO_DROPOUT}
"""
SCHEDULER = {"max_lr": 1e-3, "min_lr": 0.0, "decay_style": "cosine", "num_steps": 24}
SCHEDULER |= {"warmup_steps": 8, "decay_steps": 48}


def saved_run(iteration=3, **args):
    """The rig's run as BigScience's code would have saved it, with these arguments changed."""
    stored = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "seq_length": 16}
    stored |= {"max_position_embeddings": 16, "make_vocab_size_divisible_by": 8, "seed": 1234}
    stored |= {"micro_batch_size": 2, "global_batch_size": 8, "train_iters": 6, "split": "90,5,5"}
    stored |= {
        "consumed_train_samples": 24,
        "consumed_valid_samples": 8,
        "data_path": [str(corpus())],
    }
    stored |= {"codecarbon_dir": None, "kill_switch_path": None}
    stored |= {"hidden_dropout": 0.0, "attention_dropout": 0.0}
    state = train_once(RUN, "--exit-interval 3").final
    return Saved(state, stored | args, iteration, header={"lr_scheduler": SCHEDULER})


def chain(folder):
    return f"--load {folder} --save {folder}"


def job_of(*flags):
    return prepare(read_request(command(RUN, *flags), {}))


def batch_of(iteration, *flags):
    return Replay.open(read_request(command(RUN, *flags), {})).batch(iteration).tolist()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("write", "ranks"),
    [(write_legacy, ""), (write_torch_dist, f"{layout(tp=2, dp=2)} --zero-stage 3")],
)
def test_it_goes_on_through_a_chain_of_jobs(write, ranks, tmp_path):
    write(tmp_path, replace(saved_run(), tp=4, pp=2))
    whole, before = train_once(RUN), contents(tmp_path)
    first = train(RUN, chain(tmp_path), ranks, "--exit-interval 4 --keep-last 1")
    second = train(RUN, chain(tmp_path), "--keep-last 1")
    assert first.losses + second.losses == pytest.approx(whole.losses[3:], rel=1e-5)
    evaluations = [each.loss for each in first.evaluations + second.evaluations]
    assert evaluations == pytest.approx([each.loss for each in whole.evaluations[1:]], rel=1e-5)
    assert before.items() <= contents(tmp_path).items() and [*own_checkpoints(tmp_path)] == [6]


def test_it_goes_on_at_another_length_as_our_own_run_does(tmp_path):
    write_legacy(tmp_path / "theirs", saved_run())
    train(RUN, f"--save {tmp_path}/ours --exit-interval 3")
    shorter = "--seq-length 8 --global-batch-size 16 --eval-iters 0"
    theirs, ours = (train(RUN, chain(tmp_path / name), shorter) for name in ("theirs", "ours"))
    assert theirs.losses == pytest.approx(ours.losses, rel=1e-5)
    rates = [[each.learning_rate for each in run.iterations] for run in (theirs, train_once(RUN))]
    assert rates[0] == pytest.approx(rates[1][3:])
    assert batch_of(2, chain(tmp_path / "theirs"), shorter) == batch_of(2)


def test_a_save_of_theirs_that_was_cut_short_keeps_its_name_and_files(tmp_path):
    (write_legacy(tmp_path, saved_run(4)) / "mp_rank_00/model_optim_rng.pt").write_text("cut")
    write_legacy(tmp_path, saved_run())
    before = contents(tmp_path)
    train(RUN, chain(tmp_path), "--exit-interval 4")
    assert job_of(chain(tmp_path)).resume.path.name == "iter_0000004.megatron3d"
    assert before.items() <= contents(tmp_path).items()


def test_the_later_of_theirs_and_ours_is_resumed(tmp_path):
    write_legacy(tmp_path, saved_run())
    train(RUN, chain(tmp_path), "--exit-interval 4")
    write_legacy(tmp_path, saved_run(2))
    resume = job_of(chain(tmp_path)).resume
    assert resume.checkpoint and "names iter_0000002" in resume.notices[0]
    write_legacy(tmp_path, saved_run(5, consumed_train_samples=40))
    resume = job_of(chain(tmp_path)).resume
    assert resume.foreign and resume.counters.iteration == 5 and not resume.superseded


@pytest.mark.parametrize("flags", ["--load-iteration 3", "--finetune"])
def test_a_run_that_goes_back_behind_their_latest_does_so_once(flags, tmp_path):
    write_deepspeed(tmp_path, saved_run())
    write_deepspeed(tmp_path, saved_run(5, consumed_train_samples=40))
    run = train(RUN, chain(tmp_path), flags, "--exit-interval 2")
    for again in flags, "":
        assert job_of(chain(tmp_path), again).resume.counters.iteration == run.iterations[-1].number
    assert run.iterations[0].number == (1 if flags == "--finetune" else 4)


def test_their_folder_may_go_once_ours_has_begun(tmp_path):
    path = write_legacy(tmp_path, saved_run())
    train(RUN, chain(tmp_path), "--exit-interval 4")
    shutil.rmtree(path)
    assert job_of(chain(tmp_path)).resume.counters.iteration == 4


@pytest.mark.parametrize("text", ["\ufeff3\r\n", "\n 3 \n\n", "0000003"])
def test_a_tracker_as_people_type_it(text, tmp_path):
    write_legacy(tmp_path, saved_run())
    (tmp_path / "latest_checkpointed_iteration.txt").write_text(text, newline="")
    assert job_of(f"--load {tmp_path}").resume.counters.iteration == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "names no checkpoint"),
        ("../3", "names no checkpoint"),
        ("7", "iter_0000007 is damaged: the folder is missing"),
        (None, "no latest_checkpointed_iteration.txt or latest says that its save was finished"),
    ],
)
def test_a_folder_without_a_good_tracker_never_starts_afresh(text, message, tmp_path):
    write_legacy(tmp_path, saved_run())
    tracker = tmp_path / "latest_checkpointed_iteration.txt"
    tracker.unlink() if text is None else tracker.write_text(text)
    with pytest.raises(UserError, match=message):
        job_of(chain(tmp_path))


def test_a_release_starts_at_iteration_0(tmp_path):
    write_legacy(tmp_path, saved_run()).rename(tmp_path / "release")
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("release")
    resume = job_of(chain(tmp_path)).resume
    assert resume.foreign and not resume.loads_moments and resume.counters.iteration == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--save {}", "already holds iter_0000003, of Megatron or DeepSpeed"),
        ("--load {} --num-layers 4", "--num-layers is 4, but .* was trained with 2"),
        ("--load {} --vocab-size 200", "has 104 word embeddings"),
        ("--load {} --vocab-size 50", "--model-vocab-size 104"),
        ("--load {} --lr 2e-3", "--override-lr-scheduler"),
        ("--load {} --optimizer sgd", "--no-load-optim"),
        ("--load {} --optimizer muon", "--switch-to-muon"),
        ("--load {} --seed 7", "--seed is 7, but the checkpoint read its data with 1234"),
        ("--load {} --split 50,50,0", "Use the checkpoint's --split"),
        ("--load {} --sample-order core", "--sample-order is core"),
    ],
)
def test_flags_that_would_make_it_another_run_are_refused(flags, message, tmp_path):
    write_legacy(tmp_path, saved_run())
    with pytest.raises(UserError, match=message):
        job_of(flags.format(tmp_path)).open_data()


def test_it_switches_to_muon_as_our_own_checkpoint_would(tmp_path):
    write_legacy(tmp_path / "theirs", saved_run())
    train(RUN, f"--exit-interval 3 --save {tmp_path}/ours")
    switch = "--optimizer muon --switch-to-muon --load"
    theirs, ours = (train(RUN, switch, tmp_path / each).losses for each in ("theirs", "ours"))
    assert theirs == pytest.approx(ours, rel=1e-6) and ours != train_once(RUN).losses[3:]


def test_verify_starts_where_the_run_would_go_on(tmp_path, capsys):
    write_deepspeed(tmp_path, saved_run())
    main(["verify", *command(RUN, chain(tmp_path), "--steps 1 --log-level info")])
    assert "iteration 4: loss" in capsys.readouterr().out


def test_weights_alone_need_no_load_optim(tmp_path):
    for file in write_deepspeed(tmp_path, saved_run()).glob("zero_*"):
        file.unlink()
    with pytest.raises(UserError, match=r"holds no state .* Add --no-load-optim"):
        job_of(f"--load {tmp_path}")
    run = train(RUN, f"--load {tmp_path} --no-load-optim --exit-interval 4")
    assert run.losses == pytest.approx(train_once(RUN).losses[3:4], rel=1e-5)


def test_the_position_in_a_newer_checkpoint_is_in_a_file_of_its_own(tmp_path):
    counts = {"consumed_train_samples": torch.tensor(16), "consumed_valid_samples": torch.tensor(8)}
    torch.save(
        counts, write_torch_dist(tmp_path, saved_run(consumed_train_samples=0)) / "train_state.pt"
    )
    assert batch_of(4, f"--load {tmp_path}") == batch_of(3)


def test_what_a_checkpoint_lacks_is_named(tmp_path):
    write_torch_dist(tmp_path, replace(saved_run(), header={"args": None}))
    job = job_of(f"--load {tmp_path} --fp16")
    said = " ".join(job.notices)
    assert all(f"holds no {n}" in said for n in ("position", "learning rate", "dynamic loss scale"))
    assert batch_of(4, f"--load {tmp_path}") == batch_of(4)
    with pytest.raises(UserError, match="does not store its arguments"):
        open_pretrained(str(tmp_path))


@pytest.mark.parametrize(
    ("write", "extras"),
    [
        (
            write_legacy,
            {
                "grad_scaler": {
                    "scale": torch.tensor([512.0]),
                    "growth_tracker": 7,
                    "hysteresis_tracker": 1,
                }
            },
        ),
        (
            write_deepspeed,
            {
                "loss_scaler": {
                    "cur_scale": 512,
                    "cur_iter": 40,
                    "last_overflow_iter": 22,
                    "scale_window": 10,
                    "cur_hysteresis": 1,
                }
            },
        ),
    ],
)
def test_the_loss_scale_goes_on(write, extras, tmp_path):
    write(tmp_path, replace(saved_run(), dtype=torch.float16, extras=extras))
    assert job_of(f"--load {tmp_path} --fp16").resume.loss_scale == LossScale(512, 1, 7)


def test_a_longer_run_keeps_the_order_that_theirs_had(tmp_path):
    """Their index was for a few epochs. One for more would have shuffled them another way."""
    write_dataset(tmp_path / "short", [range(n, n + 30) for n in range(9)])
    data = f"--data-path {tmp_path}/short --split 100,0,0"
    write_legacy(tmp_path, saved_run(data_path=[f"{tmp_path}/short"], split="100,0,0"))
    longer = f"{data} --train-iters 60 --override-lr-scheduler"
    assert batch_of(5, longer, f"--load {tmp_path}") == batch_of(5, data) != batch_of(5, longer)


def test_a_blend_that_has_moved_is_found_by_its_names(tmp_path):
    for number, language in enumerate(["en", "fr"]):
        (tmp_path / language).mkdir()
        write_dataset(tmp_path / language / "text", [[number] * 20 + [n] * 20 for n in range(60)])
    write_legacy(
        tmp_path / "run", saved_run(data_path=["0.7", "/gone/en/text", "0.3", "/gone/fr/text"])
    )
    en, fr, load = f"0.7 {tmp_path}/en/text", f"0.3 {tmp_path}/fr/text", f"--load {tmp_path}/run"
    expected = batch_of(4, f"--split 90,5,5 --data-path {en} {fr}")
    assert batch_of(4, f"--split 90,5,5 --data-path {fr} {en}", load) == expected
    write_dataset(tmp_path / "other", [range(90)] * 20)
    with pytest.raises(UserError, match="trained on /gone/en/text, which is gone"):
        batch_of(4, f"--split 90,5,5 --data-path {tmp_path}/other", load)


def test_many_moved_datasets_of_one_name_are_found_in_linear_time():
    def located(old, new):
        config = SimpleNamespace(data=DataConfig(data_path=tuple(new)))
        return _located(Path("run"), config, old)

    old, new = ([f"/{top}/{n}/text" for n in range(3000)] for top in ("gone", "new"))
    started = time.process_time()
    assert located(old, new[::-1]) == new and time.process_time() - started < 5
    assert located(["/gone/a/text", "/gone/b/text.bin"], new[:2]) == new[:2]  # by their places
    with pytest.raises(UserError, match="no one dataset of that name"):
        located(["/gone/a/text"], new[:2])


def test_a_ramp_up_is_replayed_and_an_unknown_past_is_not_guessed(tmp_path):
    ramp = {"rampup_batch_size": ["2", "2", "12"], "train_samples": 48}
    write_legacy(tmp_path / "ramp", saved_run(consumed_train_samples=8, **ramp))
    schedule = job_of(f"--load {tmp_path}/ramp").batch_schedule
    assert [schedule.consumed(n) for n in range(1, 5)] == [2, 4, 8, 16]
    write_legacy(tmp_path / "odd", saved_run(consumed_train_samples=16))
    assert batch_of(4, f"--load {tmp_path}/odd") == batch_of(3)
    with pytest.raises(UserError, match="batch sizes that its checkpoint does not record"):
        batch_of(1, f"--load {tmp_path}/odd")


def test_other_commands_take_the_architecture_from_its_arguments(tmp_path, capsys):
    saved = replace(saved_run(), tp=2, pp=2, dtype=torch.bfloat16)
    path, ids = write_deepspeed(tmp_path / "theirs", saved), "--vocab-size 101"
    main(f"convert --load {path} --save {tmp_path}/ours {ids}".split())
    ours = open_pretrained(f"{tmp_path}/ours")
    assert ours.dtype == "bfloat16"
    for name, weight in saved.state["weight"].items():
        assert torch.equal(ours.read(name, Box.whole(weight.shape)), weight.bfloat16().float())

    (tmp_path / "text.jsonl").write_text(json.dumps({"text": "1 2 3 4 5 6"}))
    capsys.readouterr()
    for flags in (
        "generate --greedy --max-new-tokens 5 --prompt 7",
        f"evaluate --data-path {corpus()}",
    ):
        said = []
        for source in f"{path.parent} {ids}", tmp_path / "ours":
            main(f"{flags} --load {source}".split())
            said.append(capsys.readouterr().out)
        assert said[0] and said[0] == said[1]

    with pytest.raises(SystemExit, match="Name another folder"):
        main(f"convert --load {path} --to-hf {path} --overwrite".split())
    main(["inspect", str(path.parent)])
    said = capsys.readouterr().out
    assert "global_step3: readable" in said and "--num-layers 2 --hidden-size 32" in said
    assert "after 24 samples" in said and "TP 2 x PP 2 x DP 1" in said
    run = train(RUN, f"--pretrained-checkpoint {path.parent} --train-iters 2")
    assert torch.equal(run.initial["weight"][name], weight.bfloat16().float())
