"""A job resumes the run that was saved, or says how it differs."""

import dataclasses
import random
import shutil
from functools import partial

import pytest
from safetensors.torch import load_file, save_file

from megatron import UserError
from megatron.checkpoint.manifest import Manifest
from megatron.cli import main
from megatron.config.flags.command_line import read_request
from megatron.data import fingerprint
from megatron.data.indexed import write_dataset
from megatron.data.tokenizer import NullTokenizer
from megatron.launch.local_ranks import launch
from megatron.pretrained.fingerprint import model_fingerprint
from megatron.pretrained.inheritance import inherit, open_pretrained
from megatron.training.identity import Identity
from megatron.training.job import run_job
from tests import harness
from tests.harness import command, corpus, layout, train, train_once
from tests.hf.models import saved
from tests.posttrain import rig

RUN = "--train-iters 6 --num-layers 1"


def chain(folder):
    return f"--save {folder} --load {folder}"


def identity(*flags):
    return Identity.of(read_request(command(RUN, *flags), {}).config, NullTokenizer(101))


def copy_of_corpus(prefix):
    for ending in ".bin", ".idx":
        shutil.copy(f"{corpus()}{ending}", f"{prefix}{ending}")
    return f"--data-path {prefix} --split 90,5,5"


def other_corpus(prefix):
    write_dataset(prefix, [range(n % 50, 101) for n in range(100)])
    return f"--data-path {prefix} --split 90,5,5"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    train(RUN, f"--save {folder} --save-interval 2 --exit-interval 4")
    return folder


def test_layout_logging_launching_and_paths_are_no_part_of_it(tmp_path):
    flags = f"""
        {layout(2, 1, 2)} --zero-stage 3 --micro-batch-size 1 --checkpoint-activations
        --make-vocab-size-divisible-by 128 --optimizer-cpu-offload --log-interval 7 --eval-iters 3
        --tensorboard-dir a --save b --save-interval 2 --exit-interval 4 --max-restarts 2
        --data-cache-path c --override-lr-scheduler {copy_of_corpus(tmp_path / "moved")}
    """
    assert identity(flags).changes_since(identity()) == {}


@pytest.mark.parametrize(
    "flags",
    ["--seed 2", "--lr 0.5", "--bf16", "--hidden-dropout 0", "--eod-mask-loss", "--clip-grad 2"],
)
def test_what_decides_the_maths_is(flags):
    (words,) = identity(flags).changes_since(identity()).values()
    assert words.startswith(flags.split()[0])


def test_a_large_file_is_sampled_to_its_last_byte_and_a_small_one_read_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "_BLOCK_OF_RECORDS", 4)
    chance, path = random.Random(0), tmp_path / "file"
    for size in range(1, 200):
        content = bytearray(chance.randbytes(size))
        path.write_bytes(content)
        before = fingerprint.data_fingerprint(path)
        content[chance.randrange(size) if size <= 64 else -1] ^= 1
        path.write_bytes(content)
        assert fingerprint.data_fingerprint(path) != before


def test_a_models_fingerprint_follows_its_weights_and_not_its_path(tmp_path):
    copy = shutil.copytree(saved("gpt2"), tmp_path / "copy")
    expected = model_fingerprint(open_pretrained(str(saved("gpt2"))))
    assert model_fingerprint(open_pretrained(str(copy))) == expected
    tensors = {k: v.clone() for k, v in load_file(copy / "model.safetensors").items()}
    tensors[next(name for name in tensors if name.endswith("c_attn.weight"))] *= 1.001
    save_file(tensors, copy / "model.safetensors")
    assert model_fingerprint(open_pretrained(str(copy))) != expected


def test_no_load_optim_acts_once_in_a_chain_that_logs_by_job(base, tmp_path):
    folder = shutil.copytree(base, tmp_path / "run")
    flags = RUN, chain(folder), "--no-load-optim --train-iters 9 --lr-warmup-iters 4"
    whole = train(*flags, f"--save {tmp_path}/whole --load {base}")
    jobs = [
        train(*flags, f"--exit-interval 2 --tensorboard-dir {tmp_path}/{job}") for job in range(3)
    ]
    assert [loss for job in jobs for loss in job.losses] == whole.losses


def test_a_requeued_finetune_resumes_on_other_ranks_and_under_a_later_release(base, tmp_path):
    source = shutil.copytree(base, tmp_path / "source")
    flags = f"{RUN} --load {source} --finetune"
    whole = train(flags)
    first = train(flags, f"--save {tmp_path}/run --exit-interval 2")
    # An earlier release knew one flag fewer, and another that is gone.
    path = tmp_path / "run/iter_0000002/manifest.json"
    manifest = Manifest.read(path)
    for stored in manifest.run["flags"], manifest.run["identity"]["settings"]:
        stored["gone"] = stored.pop("adam_eps")
    path.write_bytes(manifest.to_bytes())
    with pytest.raises(UserError, match=r"differs from this one: --adam-eps 1e-08 -> 0\.1\. "):
        train(flags, f"--save {tmp_path}/run --adam-eps 0.1")
    with pytest.raises(UserError, match="differs from this one: the training data"):
        train(flags, f"--save {tmp_path}/run", other_corpus(tmp_path / "other"))
    second = train(flags, f"--save {tmp_path}/run --exit-interval 4 --log-interval 3 --nproc 2")
    third = train(flags, f"--save {tmp_path}/run --load {source.rename(tmp_path / 'moved')}")
    assert first.losses + second.losses + third.losses == pytest.approx(whole.losses, rel=1e-5)
    with pytest.raises(UserError, match="which this run does not continue"):
        train(flags, f"--save {tmp_path}/run --load {base}/iter_0000002")


@pytest.mark.parametrize("start", ["--load {base} --finetune", "--load {folder}"])
def test_without_a_global_batch_size_a_run_keeps_its_own(start, base, tmp_path, monkeypatch):
    monkeypatch.setattr(harness, "RIG", harness.RIG.replace("--global-batch-size 8", ""))
    flags = f"{RUN} --lr-decay-style linear --save {tmp_path}"
    flags += " " + start.format(base=base, folder=tmp_path)
    whole = train(flags.replace(str(tmp_path), f"{tmp_path}/whole"), "--global-batch-size 4")
    jobs = [train(flags, "--exit-interval 2", more) for more in ("--nproc 2", "")]
    with pytest.raises(UserError, match="has batches of 4, which is no multiple of"):
        train(flags, "--micro-batch-size 3")
    jobs.append(train(flags, "--micro-batch-size 1"))
    assert [loss for job in jobs for loss in job.losses] == pytest.approx(whole.losses, rel=1e-5)


@pytest.mark.parametrize("batch", [16, 4])
def test_a_branch_at_another_batch_size_decays_over_its_last_iterations(batch, base, tmp_path):
    flags = f"""
        {RUN} --load {base} --save {tmp_path} --train-iters 8 --lr-decay-style WSD
        --lr-wsd-decay-iters 4 --lr-wsd-decay-style linear --global-batch-size {batch}
    """
    first = train(flags, "--override-lr-scheduler --exit-interval 6")
    records = first.iterations + train(flags).iterations
    assert [each.learning_rate for each in records] == pytest.approx([75e-5, 50e-5, 25e-5, 0])


def test_a_restarted_schedule_counts_its_iterations_from_the_restart(base, tmp_path):
    flags = f"{RUN} --train-iters 9 --lr-warmup-iters 4 --global-batch-size 4 --save {tmp_path}"
    first = train(flags, f"--load {base} --no-load-optim --exit-interval 6")
    second = train(flags, f"--load {tmp_path} --train-iters 8")
    rates = [each.learning_rate for each in first.iterations + second.iterations]
    assert rates == pytest.approx([25e-5, 50e-5, 75e-5, 1e-3])


def test_a_finished_run_says_so_and_refuses_new_data(tmp_path, capsys):
    data = shutil.copy(rig.preferences(), tmp_path / "data.jsonl")
    flags = f"{chain(tmp_path / 'run')} --data-path {data} --log-level warning"
    rig.run("sft", flags)
    assert not rig.run("sft", flags).iterations
    assert "has finished, at iteration 3, so nothing is left" in capsys.readouterr().out
    data.write_text("".join(data.read_text().splitlines(keepends=True)[100:]))
    with pytest.raises(UserError, match=r"finished.*the training data.*--pretrained-checkpoint"):
        rig.run("sft", flags)


@pytest.mark.parametrize(
    ("step", "maker", "flag"),
    [("dpo", "sft", "--pretrained-checkpoint"), ("ppo", "reward", "--reward-checkpoint")],
)
def test_a_resumed_run_keeps_its_reference_and_its_scorer(step, maker, flag, tmp_path):
    folder, moved = tmp_path / "model", tmp_path / "moved"
    rig.run(maker, chain(folder), "--lr 0.01 --exit-interval 1")
    whole = rig.run(step, flag, folder, "--train-iters 4")
    job = partial(rig.run, step, chain(tmp_path / "run"), "--train-iters 4 --exit-interval 1", flag)
    first = job(folder)
    rig.run(maker, chain(folder), "--lr 0.01")
    second, third = job(folder), job(folder.rename(moved))
    assert first.losses + second.losses + third.losses == whole.losses[:3]
    with pytest.raises(UserError, match=rf"the {flag} of .* was .*iter_0000001 as it was then"):
        job(moved / "iter_0000003")
    shutil.rmtree(moved / "iter_0000001")
    with pytest.raises(UserError, match="iter_0000003 now holds other weights"):
        job(moved)


def test_sft_outlives_its_source_but_does_not_take_another(tmp_path):
    folder = tmp_path / "model"
    rig.run("sft", chain(folder), "--exit-interval 1")
    whole = rig.run("sft", f"--pretrained-checkpoint {folder}")
    flags = chain(tmp_path / "run"), "--exit-interval 1"
    first = rig.run("sft", *flags, f"--pretrained-checkpoint {folder}")
    rig.run("sft", chain(folder), "--keep-last 1")
    second = rig.run("sft", *flags, f"--pretrained-checkpoint {folder}")
    assert first.losses + second.losses == whole.losses[:2]
    with pytest.raises(UserError, match=r"the --pretrained-checkpoint of .* holds other weights"):
        rig.run("sft", *flags)


def test_a_finished_rlhf_is_not_judged_by_the_model_that_stands_in_for_its_actor(tmp_path, capsys):
    flags = rig.command("rlhf", f"--save {tmp_path} --train-iters 1 --eval-iters 0")
    for _ in range(2):
        main(["rlhf", *flags, "--sft-flags=--norm-epsilon 0.001"])
    assert "ppo: done already" in capsys.readouterr().out


def test_a_damaged_source_is_named_and_not_tried_for_ever(base, tmp_path):
    folder = shutil.copytree(base, tmp_path / "source")
    path = folder / "iter_0000004/rank_00000.safetensors"
    content = path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    path.write_bytes(content[:start] + bytes(len(content) - start))
    with pytest.raises(UserError, match=r"rank_00000\.safetensors is damaged"):
        train(RUN, f"--pretrained-checkpoint {folder}")


def _do_nothing(job, world):
    pass


def _rank_of_its_own_mind(request, last):
    if request.launch.rank == request.topology.size - 1:
        request = dataclasses.replace(last, launch=request.launch)
    run_job(request, _do_nothing)


def start_two_ranks(first, second):
    requests = [read_request(command(RUN, "--nproc 2", f), {}, inherit) for f in (first, second)]
    launch(requests[0], partial(_rank_of_its_own_mind, last=requests[1]))


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("", "--seed 7", "--seed is 1234 on rank 0, but 7 on rank 1"),
        ("", "--lr 0.5", r"--lr is 0\.001 on rank 0, but 0\.5 on rank 1"),
        ("", layout(tp=2), "--tensor-model-parallel-size is 1 on rank 0, but 2 on rank 1"),
        ("", "{other}", "the training data is .*text with .* but .*other with"),
        (
            "--load {base}/iter_0000002 --finetune",
            "--load {base} --finetune",
            "the checkpoint is .*iter_0000002 .* but .*iter_0000004",
        ),
        (
            "--pretrained-checkpoint {base}/iter_0000002 --eval-only --eval-iters 1",
            "--pretrained-checkpoint {base} --eval-only --eval-iters 1",
            "--pretrained-checkpoint is .*iter_0000002 .* but .*iter_0000004",
        ),
    ],
    ids=["seed", "rate", "layout", "data", "load", "source"],
)
def test_ranks_that_differ_stop_and_name_it(first, second, message, base, tmp_path):
    names = {"base": base, "other": other_corpus(tmp_path / "other")}
    with pytest.raises(UserError, match=f"would not make the same run: {message}"):
        start_two_ranks(first.format(**names), second.format(**names))


def test_ranks_may_keep_the_same_files_in_different_places(base, tmp_path):
    copy = shutil.copytree(base, tmp_path / "copy")
    local = f"--load {copy} {copy_of_corpus(tmp_path / 'local')} --log-interval 3"
    start_two_ranks(f"--load {base} --eval-iters 1", f"{local} --eval-iters 1")
    assert train(RUN, local).losses == train_once(RUN).losses[4:]
