"""Reward functions: what they are given, and what becomes of a run when one fails."""

import re
import shutil
import subprocess
import sys
import time

import pytest

from megatron import UserError
from megatron.cli import main
from megatron.posttrain.records import Record
from megatron.training.reports.metrics_file import MetricsFile
from tests.data.helpers import write_gpt2
from tests.harness import ROOT, assert_same_tensors, layout
from tests.hf.models import random_model
from tests.posttrain import rig
from tests.posttrain.groups import FUNCTIONS, flags, functions, metrics, rows, run

#: Every round has both records.
ONE_EPOCH_A_ROUND = "--split 1,0,0 --num-generations 4"


def test_a_function_gets_what_trl_would_give_it(tmp_path):
    spied, log = tmp_path / "spied.jsonl", tmp_path / "answers.jsonl"
    records = [
        {"prompt": "1 2", "answer": "3", "spy": str(spied), "Level": {"a": [1]}},
        {"prompt": "4", "spy": str(spied)},
    ]
    data = rig.write_jsonl(tmp_path / "data.jsonl", records)
    own = f"--data-path {data} {functions('spy', 'low_ids')} --reward-weights 2 -1"
    found = run(own, ONE_EPOCH_A_ROUND, f"--answers-file {log} --logged-answers 5")
    calls = rows(spied)
    assert [(each.pop("global_step"), each.pop("max_steps")) for each in calls] == [
        (step, 3) for step in range(3)
    ]
    call = calls[0]
    assert call.keys() == {"prompts", "completions", "completion_ids", "answer", "spy", "Level"}
    columns = sorted(zip(call["prompts"], call["answer"], call["Level"], strict=True), key=str)
    assert columns == [("1 2", "3", {"a": [1]})] * 4 + [("4", None, None)] * 4
    for text, ids in zip(call["completions"], call["completion_ids"], strict=True):
        assert text == rig.words(ids[:-1] if ids[-1] >= 85 else ids)

    logged = found.iterations[0].metrics
    assert logged["reward"] == pytest.approx(2 * 0.5 - logged["rewards/low_ids"])
    assert (logged["rewards/spy"], logged["rewards/spy/two_lines"]) == (0.5, 0.25)
    assert [row["iteration"] for row in rows(log)] == [1] * 5 + [2] * 5 + [3] * 5
    for n, row in enumerate(rows(log)[:5]):
        assert (row["prompt"], row["answer"]) == (call["prompts"][n], call["completions"][n])
        assert row["record"] == f"{data}:{1 + (row['prompt'] == '4')}"
        assert row["extra"] == {"first": call["completion_ids"][n][0]}
        assert row["reward"] == pytest.approx(1 - row["rewards"]["low_ids"])


def test_the_fields_beside_a_prompt_go_only_to_the_functions(tmp_path, capsys):
    spied, chat = tmp_path / "spied.jsonl", [{"role": "user", "content": "9"}]
    hidden = {"input": "5", "context": "6", "question": "7", "messages": chat, "answer": {"a": 8}}
    data = rig.write_jsonl(tmp_path / "a.jsonl", [{"prompt": "1 2", "spy": str(spied)} | hidden])
    own = f"--data-path {data} {functions('spy')} {ONE_EPOCH_A_ROUND} --train-iters 1"
    run(own)
    (call,) = rows(spied)
    assert call["prompts"] == ["1 2"] * 8
    assert {name: call[name][0] for name in hidden} == hidden
    capsys.readouterr()
    main(["samples", "grpo", *rig.command("grpo", flags(own)), "--iteration", "1"])
    shown = capsys.readouterr()
    assert "\n1 2\n" in shown.out and "a prompt: 1 2\n" in shown.err
    assert "1 with the field 'context', which only the reward functions see" in shown.err


@pytest.mark.parametrize(
    ("columns", "question"),
    [
        ({"prompt": "instruction"}, "1 2"),
        ({"prompt": "instruction", "context": "input"}, "1 2\n\n6"),
    ],
)
def test_only_columns_can_join_a_field_to_a_prompt(columns, question):
    record = Record({"prompt": "1 2", "context": "6"}, columns)
    record.isolate_prompt()
    assert [each.text for each in record.question().messages] == [question]


def test_a_begun_answer_is_not_dropped_from_a_prompt(tmp_path):
    turns = [{"role": "user", "content": "1"}, {"role": "assistant", "content": "2"}]
    data = rig.write_jsonl(tmp_path / "a.jsonl", [{"prompt": turns}])
    with pytest.raises(UserError, match=r"a\.jsonl:1: a prompt that ends with the assistant's"):
        run(f"--data-path {data}")


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [("completions", "unexpected keyword"), ("truth, **kwargs", "missing a required .*'truth'")],
)
def test_a_wrong_signature_is_named_at_the_start(parameters, cause, tmp_path):
    (tmp_path / "own.py").write_text(f"def f({parameters}): ...")
    with pytest.raises(UserError, match=rf"own\.py:f cannot be called: .*{cause}.*: 'Target'\."):
        run(f"--reward-function {tmp_path}/own.py:f")


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ("--max_completion_length 4", "Did you mean --max-answer-seq-len"),
        ("--max-answer-seq-len 4096", "no room .* Add --max-prompt-seq-len"),
    ],
)
def test_a_length_from_trl_gets_a_pointer(own, message):
    with pytest.raises(SystemExit, match=message):
        main(["grpo", *rig.command("grpo", flags(own))])


def test_a_chat_comes_as_messages(tmp_path):
    random_model("gpt2", vocab_size=400, n_positions=64).save_pretrained(tmp_path / "model")
    write_gpt2(tmp_path / "model")
    turns = [{"role": "user", "content": "Hi"}]
    records = [{"prompt": turns}, {"messages": [*turns, {"role": "assistant", "content": "Ho"}]}]
    spied = tmp_path / "spied.jsonl"
    data = rig.write_jsonl(tmp_path / "a.jsonl", [each | {"spy": str(spied)} for each in records])
    own = f"--pretrained-checkpoint {tmp_path}/model --data-path {data} {functions('spy')}"
    run(own, ONE_EPOCH_A_ROUND, "--train-iters 1")
    (call,) = rows(spied)
    assert call["prompts"] == [turns] * 8
    for (message,) in call["completions"]:
        assert message["role"] == "assistant" and isinstance(message["content"], str)


def test_a_reward_model_is_mixed_in_with_its_weight():
    model = f"--reward-checkpoint {rig.reward_model()} --train-iters 1"
    mixed = run(model, functions("low_ids"), "--reward-weights 0 2").iterations[0].metrics
    own = flags(model, "--num-generations 4").replace(functions("low_ids", "near_target"), "")
    alone = rig.run("grpo", own).iterations[0].metrics
    assert mixed["rewards/model"] == alone["reward"] == pytest.approx(mixed["reward"] / 2)


def test_ppo_learns_from_a_function_alone_and_resumes(tmp_path):
    size = "--train-iters 8 --global-batch-size 64 --micro-batch-size 64 --max-answer-seq-len 2"
    own = flags(functions("low_ids"), size, "--lr 2e-3 --ppo-epochs 2 --kl-coef 0")
    whole = rig.run("ppo", own)
    assert metrics(whole, "reward")[-1] > metrics(whole, "reward")[0] + 0.2
    rig.run("ppo", own, f"--save {tmp_path} --exit-interval 6")
    assert rig.run("ppo", own, f"--load {tmp_path}").losses == whole.losses[6:]


def faulty_run(folder, fault):
    records = [{"prompt": "1 2", "fault": None}, {"prompt": "3", "fault": fault}]
    data = rig.write_jsonl(folder / "data.jsonl", records)
    own = f"--data-path {data} {functions('low_ids', 'faulty')} {ONE_EPOCH_A_ROUND}"
    return f"{own} --save {folder}/run --load {folder}/run"


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", r"raised KeyError in line \d+ \(.*no such .* thing"),
        ("nan", "returned nan"),
        ("text", "returned '1'"),
        ("drop", r"returned the wrong length \(4 rewards for 8 answers, and 0 rewards .* alone\)"),
        ("exit", "raised SystemExit"),
        ("crash", "ended its process"),
        ("sleep", "did not return within 1 s"),
        pytest.param("spin", "did not return within 1 s", marks=pytest.mark.slow),
    ],
)
def test_a_failure_names_the_function_and_the_record(fault, message, tmp_path):
    own = faulty_run(tmp_path, fault) + " --reward-timeout 1" * ("within" in message)
    whole = rf"py:faulty {message}.*, on the answer '[\d ]*' to .*data.jsonl:2\. .* 2 is saved"
    with pytest.raises(UserError, match=whole):
        run(own)
    assert (tmp_path / "run/iter_0000002/manifest.json").exists()


def validated_run(folder, *more, faulty=None):
    """Validates after iterations 2 and 4. Returns the validation losses and the answers."""
    records = [
        {"prompt": str(n), "fault": "raise" if str(n) == faulty else None} for n in range(40)
    ]
    data = rig.write_jsonl(folder.parent / "data.jsonl", records)
    own = f"--data-path {data} --split 1,1,0 --eval-iters 5 --num-generations 2 --save {folder}"
    own += f" --load {folder} --metrics-file {folder}/metrics --answers-file {folder}/answers"
    length = "--train-iters 5 --eval-interval 2"
    rig.main(["grpo", *rig.command("grpo", flags(functions("faulty"), own), length, *more)])
    losses = {row["iteration"]: row.get("valid/loss") for row in rows(folder / "metrics")}
    return losses, rows(folder / "answers")


@pytest.fixture
def whole(tmp_path):
    return validated_run(tmp_path / "whole")


@pytest.fixture
def owing(whole, tmp_path, monkeypatch):
    """The folder of a run whose reward function failed late in its first validation."""
    *_, last = dict.fromkeys(each["prompt"] for each in whole[1] if each["iteration"] == 2)
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="Iteration 2 is saved"):
        # A launcher may kill the rank that reports before it has closed its files.
        patch.setattr(MetricsFile, "close", lambda self: self._file.close())
        validated_run(tmp_path / "owing", faulty=last)
    assert [row.get("valid/loss") for row in rows(tmp_path / "owing/metrics")] == [None, None]
    assert rows(tmp_path / "owing/answers")[-1]["is_held_out"]
    return tmp_path / "owing"


def test_a_validation_that_failed_is_done_by_the_next_job(owing, whole):
    assert [number for number, loss in whole[0].items() if loss is not None] == [2, 4, 5]
    assert validated_run(owing) == whole


def test_an_owed_validation_heeds_the_time_limit_and_the_run_moves_on(owing, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + 10))
    assert validated_run(owing)[0] == {1: None, 2: None, 3: None}
    assert (owing / "iter_0000003").exists()


def test_a_branch_owes_no_validation(owing, tmp_path):
    _, answers = validated_run(tmp_path / "branch", f"--load {owing}")
    assert answers[0]["iteration"] == 3


def test_a_failure_before_any_progress_names_the_folder_that_was_loaded(tmp_path):
    own = flags(faulty_run(tmp_path, "raise"), "--train-iters 4")
    for more in "", f"--save {tmp_path}/branch":
        with pytest.raises(SystemExit, match=f"Iteration 2 is saved in {tmp_path}/run"):
            rig.main(["grpo", *rig.command("grpo", own, more)])


@pytest.mark.parametrize("flag", ["--answers-file", "--metrics-file"])
def test_a_log_is_not_written_into_the_data(flag, tmp_path):
    data = rig.write_jsonl(tmp_path / "data.jsonl", [{"iteration": 0, "prompt": "1"}] * 2)
    before = data.read_bytes()
    own = flags(f"--data-path {data} {flag} {data}", functions("low_ids"), ONE_EPOCH_A_ROUND)
    with pytest.raises(SystemExit, match=f"{flag} is a log .*data.jsonl holds something else"):
        rig.main(["grpo", *rig.command("grpo", own, f"--save {tmp_path}/run")])
    assert data.read_bytes() == before and not (tmp_path / "run").exists()


def test_a_failure_on_no_single_answer_names_the_records_of_the_call(tmp_path):
    with pytest.raises(
        UserError, match=r"no list .* 8 answers together, to .*jsonl:\d, .*jsonl:\d"
    ):
        run(faulty_run(tmp_path, "together"))


@pytest.mark.slow
def test_of_async_functions_the_one_that_hangs_is_named():
    own = functions("near_target", "stalled", "near_target", "low_ids")
    with pytest.raises(UserError, match=r":stalled did not return within 0.5 s"):
        run(own, "--reward-timeout 0.5")


@pytest.mark.slow
def test_all_ranks_stop_with_one_message_and_the_run_goes_on_once_it_is_mended(tmp_path):
    own = flags(faulty_run(tmp_path, "raise"), layout(dp=2), "--zero-stage 3 --train-iters 4")
    words = sys.executable, "-m", "megatron", "grpo", *rig.command("grpo", own)
    done = subprocess.run(words, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 1 and "\x1b" not in done.stderr
    assert re.fullmatch(r"megatron: error: the reward function .* 2 is saved in .*\n", done.stderr)
    mended = tmp_path / FUNCTIONS.name
    mended.write_text(FUNCTIONS.read_text().replace('case "raise"', 'case "never"'))
    own = own.replace(str(FUNCTIONS), str(mended))
    rest = rig.run("grpo", own)
    shutil.rmtree(tmp_path / "run")
    whole = rig.run("grpo", own)
    assert rest.losses == whole.losses[2:]
    assert_same_tensors(rest.final, whole.final, rtol=0, atol=0)


def test_a_signal_to_the_whole_job_does_not_end_the_functions():
    assert len(run(functions("interrupted")).iterations) == 3


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("rewards.py", "Write FILE.py:NAME"),
        ("nowhere.py:score", "nowhere.py, which is not a file"),
        (f"{FUNCTIONS}:score", "names score, which .* does not define"),
        (f"{FUNCTIONS}:NOT_A_FUNCTION", "is no function"),
        ("{folder}/broken.py:score", "broken.py, line 1, raised ModuleNotFoundError"),
    ],
)
def test_a_function_that_cannot_be_loaded_is_refused(reference, message, tmp_path):
    (tmp_path / "broken.py").write_text("import nothing_of_the_kind\n")
    with pytest.raises(UserError, match=message):
        run(f"--reward-function {reference.format(folder=tmp_path)}")


def test_only_the_command_line_makes_code_run(tmp_path):
    code, trace, folder = tmp_path / "judge.py", tmp_path / "ran", tmp_path / "run"
    code.write_text(f"{FUNCTIONS.read_text()}\nPath({str(trace)!r}).touch()\n")
    own = flags(f"--reward-function {code}:low_ids --save {folder} --load {folder} --train-iters 1")
    main(["grpo", *rig.command("grpo", own)])
    assert f"--reward-function {code}:low_ids\n" in (folder / "flags.yaml").read_text()
    trace.unlink()
    with pytest.raises(SystemExit, match=f"only the command line may.* --reward-function {code}:"):
        main(["grpo", "--config", str(folder / "flags.yaml")])
    with pytest.raises(UserError, match="nothing judges the answers"):
        rig.run("grpo", own.replace(f"--reward-function {code}:low_ids", ""))
    (tmp_path / "all.yaml").write_text(f"ppo-flags: --reward-function {code}:low_ids\n")
    with pytest.raises(SystemExit, match="only the command line may name Python code"):
        main(["rlhf", "--config", str(tmp_path / "all.yaml"), "--save", str(tmp_path / "rlhf")])
    main(["samples", "grpo", *rig.command("grpo", own), "--iteration", "1"])
    main(["generate", "--load", str(folder), "--max-new-tokens", "2", "--num-samples", "1"])
    assert not trace.exists()
