"""Which records a run reads: its splits, its length, and what a resume does with changed data."""

import contextlib
import json

import pytest

from megatron import UserError
from megatron.cli import main
from megatron.config.flags.posttrain_commands import posttrain_parser
from megatron.config.posttrain import DpoConfig
from megatron.posttrain.settings import read_step
from tests.posttrain.rig import command, request_for, run, words, write_jsonl


def pairs(path, numbers):
    records = ({"prompt": words(divmod(n, 90)), "chosen": "1", "rejected": "2"} for n in numbers)
    return write_jsonl(path, records)


@pytest.fixture
def prompts(capsys):
    def of_iteration(iteration, *flags, step="dpo"):
        """The numbers of its records."""
        capsys.readouterr()
        main(["samples", step, *command(step, *flags), "--iteration", str(iteration), "--json"])
        firsts = (sample[0]["ids"] for sample in json.loads(capsys.readouterr().out))
        return [90 * ids[0] + ids[1] for ids in firsts]

    return of_iteration


def test_a_records_split_does_not_depend_on_the_others(tmp_path, prompts):
    def trained(numbers):
        data = pairs(tmp_path / f"{len(numbers)}.jsonl", numbers)
        return set(prompts(1, f"--data-path {data} --split 80,20,0 --global-batch-size 1000"))

    whole = trained(range(1000))
    assert 760 < len(whole) < 840
    assert trained([*range(999, 0, -1)]) == whole - {0}


@pytest.fixture
def stopped(tmp_path):
    """The flags of a run that has read 16 records of a.jsonl."""
    flags = f"--save {tmp_path}/run --load {tmp_path}/run --train-iters 6 --split 90,10,0"
    data = pairs(tmp_path / "a.jsonl", range(100))
    main(["dpo", *command("dpo", flags, f"--data-path {data} --exit-interval 2")])
    return f"{flags} --data-path {data}"


def test_a_resumed_run_goes_on_in_each_file_wherever_it_lies(stopped, tmp_path, prompts):
    following = prompts(3, stopped)
    moved, added = (
        pairs(tmp_path / "moved.jsonl", range(100)),
        pairs(tmp_path / "b.jsonl", range(500, 600)),
    )
    mixed = f"{stopped} --data-path 1 {added} 1 {moved}"
    assert [n for n in prompts(3, mixed) if n < 100] == following[:4]
    assert prompts(2, mixed) == prompts(2, stopped)
    expected = prompts(4, mixed)
    main(["dpo", *command("dpo", mixed, "--exit-interval 3")])
    assert prompts(4, mixed) == expected and prompts(2, mixed) == prompts(2, stopped)


def test_a_changed_file_is_named_and_read_from_its_start(stopped, tmp_path, capsys):
    pairs(tmp_path / "a.jsonl", range(1, 100))
    main(["dpo", *command("dpo", stopped, "--log-level warning")])
    assert "New or changed, and so read from the start: a.jsonl" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--seed 5", "--seed is 5"),
        ("--seq-length 8", "--seq-length is 8"),
        ("--split 80,20,0", r"the part 0:0.8 of .*a.jsonl, but the checkpoint read 0:0.9"),
        ("--stage-split 1,1,1", "--stage-split is 0.33"),
    ],
)
def test_another_order_is_refused(stopped, flag, cause):
    with pytest.raises(UserError, match=cause):
        run("dpo", stopped, flag)


def without_length(step, *flags):
    given = command(step, *flags)
    at = given.index("--train-iters")
    return [step, *given[:at], *given[at + 2 :]]


def test_epochs_set_the_length(tmp_path):
    data, metrics = pairs(tmp_path / "a.jsonl", range(20)), tmp_path / "metrics.jsonl"
    flags = f"--data-path {data} --split 1,0,0 --metrics-file {metrics}"
    main(without_length("reward", flags, "--epochs 2.5"))
    assert len(metrics.read_text().splitlines()) == 7  # 50 pairs, in batches of 8
    with pytest.raises(UserError, match="--epochs and --train-iters exclude each other"):
        request_for("reward", flags, "--epochs 1")


def test_epochs_over_changed_data_are_refused(tmp_path):
    data = pairs(tmp_path / "a.jsonl", range(32))
    flags = (
        f"--data-path {data} --split 1,0,0 --save {tmp_path}/run --load {tmp_path}/run --epochs 1"
    )
    main(without_length("reward", flags, "--exit-interval 1"))
    data.write_text(data.read_text().replace('"1", "rejected": "2"', '"2", "rejected": "1"', 1))
    with pytest.raises(SystemExit, match=r"passes over changed data.* a.jsonl"):
        main(without_length("reward", flags))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--columns completion=solutoin", "names the field 'solutoin', which no record has"),
        ("--columns ignore=rejected chosen=prompt rejected=chosen", None),
        ("--clip-reward 1e39", "--clip-reward is 1e.39, but must be at most"),
    ],
)
def test_a_flag_acts_or_is_refused(flags, message):
    with pytest.raises(UserError, match=message) if message else contextlib.nullcontext():
        assert run("ppo" if "clip" in flags else "dpo", flags, "--train-iters 1").losses


def test_a_file_of_mostly_useless_records_is_refused(tmp_path):
    records = [{"prompt": "1", "chosen": "2", "rejected": str(2 + n % 2)} for n in range(10)]
    flags = f"--data-path {write_jsonl(tmp_path / 'a.jsonl', records)} --split 1,0,0 --seq-length 8"
    with pytest.raises(UserError, match=r"5 of the 10 records .* answers that are the same"):
        run("dpo", flags)
    assert run("dpo", flags, "--skip-bad-lines").losses


def test_many_records_are_cut_only_at_a_length_that_the_user_chose(tmp_path):
    records = [{"prompt": "1", "chosen": words([n] * (40 if n < 10 else 2))} for n in range(100)]
    flags = f"--data-path {write_jsonl(tmp_path / 'a.jsonl', records)} --train-iters 1"
    with pytest.raises(UserError, match=r"10 of the 100 records in .* would be cut or dropped"):
        run("sft", flags)
    assert len(run("sft", flags, "--seq-length 16").losses) == 1


def test_the_rows_are_shown_with_their_loss(tmp_path, capsys):
    data = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "5 6", "completion": "7", "id": "x"}])
    flags = command("sft", f"--data-path {data} --split 1,0,0 --train-iters 1 --log-level info")
    main(["samples", "sft", *flags, "--iteration", "1"])
    assert "sample 0, document 1 -----\n5 6[[ 7 100]]\n" in capsys.readouterr().out
    main(["sft", *flags])
    summary = capsys.readouterr().out
    assert "chats: ids, with the end id" in summary and "[[ ]]: 5 6[[ 7 100]]" in summary
    assert "1 with the field 'id', which is not used" in summary


def test_the_defaults_are_trls():
    given = command("dpo", "--lora-rank 8")
    at = given.index("--lr")
    config = read_step(
        DpoConfig, posttrain_parser(DpoConfig).given(given[:at] + given[at + 2 :]), {}
    ).config
    assert (config.learning_rate.lr, config.lora.lora_alpha) == (1e-6, 32)


def test_the_flags_that_a_step_saves_repeat_it_and_stay_the_same_on_resuming(tmp_path):
    flags = f"--lora-rank 2 --save {tmp_path} --load {tmp_path} --exit-interval 1"
    expected = request_for("dpo", flags).config
    for _ in range(2):
        main(["dpo", *command("dpo", flags)])
    (saved,) = tmp_path.glob("flags*")
    given = posttrain_parser(DpoConfig).given(["--config", str(saved)])
    repeated = read_step(DpoConfig, given, {}).config
    assert (repeated.batch, repeated.model, repeated.records, repeated.learning_rate) == (
        (expected.batch, expected.model, expected.records, expected.learning_rate)
    )
