"""--config, and the file from which it repeats a run."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron import UserError
from megatron.cli import main
from megatron.config.flags.command_line import read_plan_request, read_request, training_parser
from megatron.config.flags.flag_file import as_yaml
from megatron.config.flags.model_commands import model_parser
from megatron.config.flags.posttrain_commands import posttrain_parser
from megatron.config.inference import GenerateConfig
from megatron.config.posttrain import SftConfig
from tests.harness import command

FLAGS = """
    --num-layers 010 --hidden-size 32 --num-attention-heads 4 --num-key-value-heads 2 --bf16
    --seq-length 16 --max-position-embeddings 16 --micro-batch-size 2 --train-iters 1_000 --lr 1e-4
    --split 969,30,1 --data-path 0.3 a 0.7 b --save no --use-flash-attn --DDP-impl local
    --skip-train-iteration-range 1-2
"""
YAML = """
# A comment.
model:
  --num-layers: 010
  hidden_size: 32
  heads: {Num-Attention-Heads: 4, num-key-value-heads: 2}
  seq-length: &length 16
  max-position-embeddings: *length

bf16: True
fp16: no
eval-only: false
load:
micro-batch-size: 2
train-iters: 1_000
lr: 1e-4
split: 969,30,1
data-path: >
  0.3 a
  0.7 b
save: no
use-flash-attn: true
ddp_impl: local
skip-train-iteration-range: [1-2]
"""
TOML = """
bf16 = true
fp16 = false
save = "no"
use_flash_attn = true
DDP-impl = "local"
[model]
num-layers = 10
hidden-size = 32
num-attention-heads = 4
num-key-value-heads = 2
max-position-embeddings = 16
[optimizer]
lr = 1e-4
train-iters = 1_000
[data]
"--seq-length" = 16
micro-batch-size = 2
split = "969,30,1"
data-path = [0.3, "a", 0.7, "b"]
skip-train-iteration-range = "1-2"
"""


@pytest.fixture
def config(tmp_path):
    def written(text, name="run.yaml"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return ["--config", str(tmp_path / name)]

    return written


@pytest.mark.parametrize(("name", "text"), [("run.yaml", YAML), ("run.TOML", TOML)], ids=["y", "t"])
def test_a_file_means_what_its_flags_mean(name, text, config):
    expected = read_request(FLAGS.split(), {})
    for content in text, "\ufeff" + text.replace("\n", "\r\n"):
        request = read_request(config(content, name), {})
        assert (request.config, request.notices) == (expected.config, expected.notices)


def test_the_command_line_wins_wherever_it_stands(config):
    flags = ["--lr", "0.5", *config(YAML), "--num-query-groups", "1", "--data-path", "c"]
    more = "--unset bf16 train_iters --fp16 --train-samples 8"
    got = read_request([*flags, *more.split()], {}).config
    assert (got.learning_rate.lr, got.model.query_groups, got.data.data_path) == (0.5, 1, ("c",))
    assert (got.precision.name, got.batch.train_iters, got.batch.train_samples) == ("fp16", None, 8)


def test_other_commands_take_a_file_too(config):
    assert read_plan_request(config(YAML + "world-size: 4"))[0].topology.size == 4
    assert posttrain_parser(SftConfig).given(config("epochs: 2")) == {"epochs": 2}
    parser = model_parser("generate", GenerateConfig)
    assert parser.given(config("prompt: Once upon")) == {"prompt": ("Once upon",)}
    assert parser.given([*config("prompt: a"), "--prompt", "b"]) == {"prompt": ("b",)}


def alias_bomb(form):
    lines = [f"a{n}: &a{n} " + form.replace("X", f"*a{n - 1}") for n in range(1, 8)]
    return "\n".join(["a0: &a0 {}", *lines])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr: 1\nlr: 2", "gives --lr two different values"),
        ("a: {norm-epsilon: 1}\nb: {layernorm_epsilon: 2}", "two different values"),
        ("num-layer: 4", "Did you mean --num-layers"),
        ("bf16: maybe", "--bf16 is a switch"),
        ("split: [9, 1]", "--split has a list"),
        ("num-layers: 1.5", "must be a whole number"),
        ("mtp-num-layers: 8", "--mtp-num-layers 8 is not supported"),
        ("save: ${HOME}/run", "only a shell expands"),
        ("config: other.yaml", "belongs on the command line"),
        ("customize: own.py:build", "names Python code, .* add --customize own.py:build"),
        ("lr: !!python/name:os.system", "has the tag"),
        ("lr: [1\nseed: 2", "not valid YAML: .*line 2"),
        ("lr: 1\n---\nlr: 2", "not valid YAML"),
        ("lr = 1", "must end in .toml"),
        ("", "must have a line like"),
        ("lr: 1".encode("utf-16"), "not UTF-8"),
        ("- " * 10_000, "nests too deeply"),
        ("a: &a {b: *a}", "nests deeper"),
        (alias_bomb("[X, X, X, X]"), "where a text belongs"),
        (alias_bomb("{" + ", ".join(f"k{n}: X" for n in range(20)) + "}"), "aliases counted"),
    ],
    ids=lambda value: "" if len(value) > 40 else None,
)
def test_a_bad_file_is_refused(text, message, config):
    with pytest.raises(UserError, match=message):
        read_request(config(text), {})


def test_a_second_file_or_an_idle_unset_is_refused(config):
    with pytest.raises(UserError, match="--config takes one file"):
        read_request([*config("", "a.yaml"), *config(YAML)], {})
    with pytest.raises(UserError, match=r"--unset names --swiglu, which .* does not have"):
        read_request([*config(YAML), "--unset", "swiglu"], {})


texts = st.text(min_size=1).filter(lambda text: not set(text) & {"$", "~"}) | st.sampled_from(
    ["null", "no", "1e3", "-1,0", "a: b", "#", "010", "a\n"]
)


@settings(max_examples=30)
@given(text=texts, words=st.lists(texts, min_size=1), rate=st.floats(0, 1))
def test_written_values_are_read_back(tmp_path_factory, text, words, rate):
    flags = {"window_size": text, "data_path": tuple(words), "lr": rate, "bf16": True}
    flags |= {"rampup_batch_size": (1, 2, 3), "profile": Path("on"), "zero_stage": 0}
    (path := tmp_path_factory.getbasetemp() / "written.yaml").write_text(as_yaml(flags))
    assert training_parser().given(["--config", str(path)]) == flags


def test_a_run_saves_a_file_that_repeats_it(tmp_path, monkeypatch):
    def losses(flags, metrics):
        main(["pretrain", *flags, "--metrics-file", metrics])
        return [json.loads(line)["loss"] for line in Path(metrics).read_text().splitlines()]

    monkeypatch.chdir(tmp_path)
    Path("ds.json").write_text('{"gradient_clipping": 0.01}')
    flags = "--train-iters 3 --save a --load a --num-key-value-heads 2 --one-logger-project secret"
    words = command(flags, "--deepspeed --deepspeed_config ds.json")
    first = losses(words, "first")
    text = Path("a/flags.yaml").read_text()
    assert losses(words, "first") == first and [*Path("a").glob("flags*")] == [Path("a/flags.yaml")]
    main(["pretrain", *words, "--log-interval", "7"])
    assert "log-interval: 7" in Path("a/flags-2.yaml").read_text()
    assert Path("a/flags.yaml").read_text() == text and "secret" not in text

    Path("ds.json").unlink()
    again = ["--config", "a/flags.yaml", "--unset", "save", "load"]
    assert len(first) == 3 and losses(again, "second") == first
    assert losses([*again, "clip-grad"], "third") != first
