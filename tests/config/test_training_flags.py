import re
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron import UserError
from megatron.config.flags.command_line import read_request, training_parser
from megatron.config.flags.foreign import foreign_flags
from megatron.config.topology import Topology
from tests.harness import ROOT, command

TP2, PP2 = "--tensor-model-parallel-size 2", "--pipeline-model-parallel-size 2"


def request_of(*flags, **environ):
    return read_request(command("--train-iters 1", *flags), environ)


def ranks(size, rank=0):
    return {"WORLD_SIZE": str(size), "RANK": str(rank), "MASTER_ADDR": "a", "MASTER_PORT": "1"}


def test_every_flag_in_the_specification_is_known(megatron_data):
    text = (megatron_data.parents[1] / "spec/flags.md").read_text().partition("## Tools")[0]
    named = set(re.findall(r"(?<![\w-])--[a-zA-Z][\w-]+", text))
    assert len(named) > 200
    assert named - set(training_parser()._option_string_actions) - set(foreign_flags()) == set()


@pytest.mark.parametrize(
    ("flags", "size", "message"),
    [
        (f"--num-attention-heads 3 --kv-channels 8 {TP2}", 2, "divide .*heads 3. .*size 1 would"),
        ("--tensor-model-parallel-size 2", 3, "multiple of 2 ranks, but the job has 3. Start 4"),
        ("--pipeline-model-parallel-size 4", 1, "multiple of 4 ranks, but the job has 1"),
        ("--global-batch-size 7 --micro-batch-size 1", 2, "is 7, .* x 2 data.* Make it 8"),
        ("--micro-batch-size 8", 2, "Make it 16, or use --micro-batch-size 4"),
        ("--num-attention-heads 5", 1, "4 heads would work"),
        ("--seq-length 17", 1, "Use --max-position-embeddings 17"),
        (f"--seq-length 15 --sequence-parallel {TP2}", 2, "--seq-length 16"),
        (f"--num-layers-per-virtual-pipeline-stage 3 {PP2}", 2, "multiple of 6"),
        ("--fp16 --bf16", 1, "--fp16 and --bf16 exclude each other"),
        ("--squared-relu --swiglu", 1, "--squared-relu and --swiglu exclude each other"),
        ("--train-samples 8", 1, "exclude each other"),
        ("--kill-switch-path ''", 1, "the path is empty"),
        (f"--lr-decay-tokens {10**400}", 1, "must be below"),
        ("'\r'", 1, "Windows line ends"),
        ("--lr nan", 1, "must be a finite number"),
        ("--hidden-dropout 1", 1, "must be below 1"),
        ("--zero-stage 4", 1, "one of 0, 1, 2, 3"),
        ("--num-layers four", 1, "--num-layers is 'four', but must be a whole number"),
        ("--num-layer 4", 1, "Did you mean --num-layers"),
        ("--micro_batch_size=4", 1, "Did you mean --micro-batch-size"),
        ("--eval-only False", 1, "ambiguous"),
        ("--pp-partition-method 'type:('", 1, "valid regular expression"),
        ("--skip-train-iteration-range 5-3", 1, "FIRST-LAST"),
        ("--tokenizer-type BertWordPieceCase", 1, "BertWordPieceCase is not supported"),
        ("--nproc 2", 2, "Drop --nproc"),
        ("--oops -1 --num-layer=4", 1, "no flag --oops. .*\n.*no flag --num-layer. Did you"),
        ("--use-bnb-optimiser", 1, "no flag --use-bnb-optimiser. (?!.*bnb)"),
        ("--lr 1 2", 1, "'2', after --lr, belongs to no flag"),
    ],
)  # fmt: skip
def test_a_mistake_is_refused_with_its_numbers_and_a_fix(flags, size, message):
    with pytest.raises(UserError, match=message):
        request_of(flags, **ranks(size))


@given(
    tp=st.integers(1, 5), pp=st.integers(1, 5), size=st.integers(1, 24), batch=st.integers(1, 50)
)
def test_following_the_advice_leads_to_a_layout_that_works(tp, pp, size, batch):
    for _ in range(4):
        flags = f"--tensor-model-parallel-size {tp} --pipeline-model-parallel-size {pp}"
        try:
            assert (
                request_of(flags, f"--global-batch-size {batch}", **ranks(size)).topology.size
                == size
            )
            return
        except UserError as error:
            if found := re.search(r"set those sizes to (\d+) and (\d+)", str(error)):
                tp, pp = map(int, found.groups())
            elif found := re.search(r"size (\d+) would work", str(error)):
                tp = int(found[1])
            else:
                batch = int(re.search(r"Make it (\d+)", str(error))[1])
    pytest.fail("the advice goes round in circles")


def test_todays_megatron_flags_keep_their_meaning():
    with pytest.raises(UserError, match="--init-method-xavier-uniform is not supported"):
        request_of("--init-method-xavier-uniform")
    assert request_of("--lazy-mpu-init").notices == ("These have no effect here: --lazy-mpu-init",)


def test_flags_without_effect_are_reported_in_one_line_and_hidden_from_help():
    names = {name: "none" * (flag.count != 0) for name, flag in foreign_flags().items()}
    names = {
        name: word for name, word in names.items() if word or not foreign_flags()[name].is_refused
    }
    idle = "--rotary-base 5 --sgd-momentum 0.5 --save-interval 3 --zero-stage 3 --sequence-parallel"
    (notice,) = request_of(idle, *(f"{name} {value}" for name, value in names.items())).notices
    assert set(notice.split(": ")[1].split()) == {*names, *re.findall(r"--\S+", idle)}
    assert not set(names) & set(re.findall(r"^  (--\S+)", training_parser().format_help(), re.M))
    assert request_of().notices == ()


def test_a_one_line_script_with_a_windows_line_end_means_the_same():
    assert request_of("--save 'run\r'").config == request_of("--save run").config


def test_both_generations_of_spellings_mean_the_same():
    old = request_of(
        "--position-embedding-type rotary --glu-activation swiglu --ffn-hidden-size 64",
        "--layernorm-epsilon 0.1 --checkpoint-activations --checkpoint-num-layers 2 --eval-only 1",
        "--eval-iters 1_0",
    ).config
    new = request_of(
        "--position-embedding-type RoPE --swiglu --norm-epsilon 0.1 --recompute-granularity full",
        "--recompute-method uniform --recompute-num-layers 2 --skip-train --eval-iters=10",
    ).config
    assert old.model.architecture() == new.model.architecture() and old.run == new.run
    for config in old, new:
        assert config.model.layernorm_epsilon == 0.1
        assert (config.compute.recompute_blocks, config.compute.checkpoint_num_layers) == (True, 2)


@pytest.mark.parametrize(
    ("environ", "message"),
    [
        ({"WORLD_SIZE": "2"}, "RANK and MASTER_ADDR and MASTER_PORT are not set"),
        (ranks(2, rank=2), "RANK is 2, but must be below"),
        ({"WORLD_SIZE": "two"}, "WORLD_SIZE is 'two'"),
    ],
)
def test_a_launchers_variables_are_checked(environ, message):
    with pytest.raises(UserError, match=message):
        request_of(**environ)


@given(pp=st.integers(1, 5), dp=st.integers(1, 5), tp=st.integers(1, 5))
def test_ranks_are_numbered_as_in_megatron(pp, dp, tp):
    topology, size = Topology(pp=pp, dp=dp, tp=tp), pp * dp * tp
    assert topology.groups("tp") == [list(range(r, r + tp)) for r in range(0, size, tp)]
    assert topology.groups("pp") == [list(range(r, size, dp * tp)) for r in range(dp * tp)]
    assert topology.groups("dp")[-1] == list(range(size - 1 - (dp - 1) * tp, size, tp))
    assert all(topology.rank(*topology.coordinates(rank)) == rank for rank in range(size))


@pytest.mark.parametrize(
    "words", ["--help", "pretrain --help", "verify --oops", "schedule", "doctor --oops"]
)
def test_help_and_flag_errors_do_not_import_torch(words):
    script = [sys.executable, "-X", "importtime", "-m", "megatron", *words.split()]
    done = subprocess.run(script, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == ("oops" in words)
    assert "megatron.cli" in done.stderr and " torch" not in done.stderr
    assert "Traceback" not in done.stderr
