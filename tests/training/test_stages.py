"""The recipes of docs/stages.md, as the page has them but for their sizes."""

import contextlib
import io
import json
import re
import shutil
import subprocess
import textwrap
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

from megatron import UserError
from megatron.checkpoint.load import Checkpoint
from megatron.cli import main
from megatron.config.flags.command_line import read_request
from megatron.data.indexed import write_dataset
from megatron.pretrained.inheritance import inherit
from megatron.training.job import prepare
from megatron.training.replay import Replay
from tests.data.helpers import numbered, write_jsonl
from tests.harness import ROOT, command, train
from tests.hf.chat_models import CHATML, base_model, tokenizer_of
from tests.hf.models import load

MODEL = """
    num-layers: 1
    hidden-size: 16
    num-attention-heads: 2
    position-embedding-type: rope
    normalization: RMSNorm
    swiglu: true
    ffn-hidden-size: 32
    disable-bias-linear: true
    vocab-size: 6000
    micro-batch-size: 1
    eval-iters: 0
    split: 1,0,0
"""
#: Each of these sources holds 2,000 ids, each once.
SOURCES = "web", "math", "books"
#: What the page's numbers are divided by, by the text before them.
SCALES = {r"-iters |-interval |iter_": 2000, r"-length |-embeddings ": 512, r"global-\S+ ": 64}


def shrunk(script):
    for before, scale in SCALES.items():

        def divided(match, scale=scale):
            return match[1] + str(int(match[2]) // scale).zfill(7 * (match[1] == "iter_"))

        script = re.sub(rf"({before})(\d+)", divided, script)
    return script


def commands(section):
    """The words of a section's commands, as a shell gives them."""
    parts = re.split(r"^## ", (ROOT / "docs/stages.md").read_text(), flags=re.M)
    start, own = parts[0], next(part for part in parts if part.startswith(section))
    start, own = ("".join(re.findall(r"```sh\n(.*?)```", part, re.S)) for part in (start, own))
    printing = r'megatron() { printf "%s\t" "$@"; echo; }'
    script = shrunk("\n".join(["megatron() { :; }", start, printing, own]))
    lines = subprocess.check_output(["sh", "-c", script], text=True).splitlines()
    return [line.split("\t")[:-1] for line in lines]


def run(words, *more):
    """Runs a command, and returns what it printed."""
    flags = ["--device", "cpu"] * (words[0] == "pretrain")
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main([*words, *flags, *more])
    return printed.getvalue()


def rows(folder, key):
    lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)[key] for line in lines]


def samples(words, last):
    """What the first iterations of a stage's whole history trained on."""
    replay = Replay.open(read_request(words[1:], {}, inherit))
    return [replay.batch(number) for number in range(1, last + 1)]


def counts(batches):
    """The input tokens of each source, of which none may come twice."""
    tokens = np.concatenate([batch[:, :-1].ravel() for batch in batches]).tolist()
    assert len(set(tokens)) == len(tokens)
    return Counter(SOURCES[token // 2000] for token in tokens)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_keeps_the_optimizer(words, saved, updates):
    job = prepare(read_request([*words[1:], "--device", "cpu"], {}, inherit))
    assert (job.resume.path.name, job.engines[0].updates) == (saved, updates)


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stages")
    (folder / "model.yaml").write_text(textwrap.dedent(MODEL))
    for number, name in enumerate(SOURCES):
        documents = numbered([100] * 20, 2000 * number)
        write_dataset(folder / f"{name}_text_document", documents)
    with contextlib.chdir(folder):
        run(*commands("# The stages"))
    return folder


@pytest.fixture
def folder(first_run, monkeypatch):
    monkeypatch.chdir(first_run)
    before = contents(first_run / "run")
    yield first_run
    assert contents(first_run / "run") == before


def test_anneal_on_a_new_blend(folder):
    (words,) = commands("Anneal")
    assert_keeps_the_optimizer(words, "iter_0000006", 6)
    rate = rows("run", "learning_rate")[5]
    said = run(words, "--exit-interval", "1") + run(words)
    assert said.count(f"anneals from {rate:g} after iteration 6 to 0 after iteration 8") == 1
    assert rows("anneal", "learning_rate") == pytest.approx([rate / 2, 0])
    assert Checkpoint(folder / "anneal/iter_0000008").manifest.run["counters"]["updates"] == 8
    assert counts(samples(words, 8)) == {"web": 7 * 64, "math": 64}


@pytest.mark.parametrize(
    ("number", "change", "rope"),
    [
        (0, "--rotary-base 10000 -> 500000.0", {"rope_theta": 500000}),
        (
            1,
            "-type rope -> yarn",
            {"rope_type": "yarn", "factor": 8, "original_max_position_embeddings": 8},
        ),
    ],
    ids=["base", "yarn"],
)
def test_extend_the_context(folder, number, change, rope):
    words = commands("Extend")[number]
    save = words[words.index("--save") + 1]
    assert_keeps_the_optimizer(words, "iter_0000010", 10)
    said = run(words)
    assert change in said and "--seq-length 8 -> 64" in said
    assert rows(save, "consumed_tokens") == [11 * 64, 12 * 64]
    assert rows(save, "learning_rate") == pytest.approx([1.5e-5, 0])
    assert counts(samples(words, 12)) == {"web": 11 * 64, "books": 64}
    run(["convert", "--load", save, "--to-hf", f"{save}-hf"])
    exported = load(f"{save}-hf").config
    assert exported.max_position_embeddings == 64
    assert rope.items() <= exported.rope_parameters.items()


def test_continue_an_open_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = base_model(template=CHATML)
    write_jsonl(tmp_path / "general.jsonl", ["Plain words of any kind."] * 500)
    write_jsonl(tmp_path / "domain.jsonl", [domain := "1 2 3 4 5 6 7 8 9"] * 500)
    *preparing, training, exporting = (
        [str(model) if word.startswith("HuggingFaceTB/") else word for word in words]
        for words in commands("Continue")
    )
    for words in *preparing, [*training, "--eval-iters", "1"], exporting:
        run(words)

    rates = rows("continued", "learning_rate")
    assert [*rates[:2], rates[-1]] == pytest.approx([1.5e-4, 3e-4, 3e-5])
    batches, tokenizer = samples(training, 8), tokenizer_of("my-model")
    texts = tokenizer.batch_decode(np.concatenate(batches), skip_special_tokens=True)
    assert sum(set(text) <= set(domain) for text in texts) == 24
    first = torch.from_numpy(batches[0])
    before, after = (load(each)(first, labels=first).loss.item() for each in (model, "my-model"))
    assert rows("continued", "loss")[0] == pytest.approx(before, rel=1e-5)
    assert after < before - 0.1


ANNEAL = "--num-layers 1 --train-iters 6 --lr-anneal-style linear"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A run that has stopped half-way through its warm-up."""
    folder = tmp_path_factory.mktemp("saved")
    flags = f"--decoupled-lr 0.01 --lr-warmup-iters 4 {logs(folder)}"
    main(
        [
            "pretrain",
            *command("--num-layers 1 --train-iters 2 --save-interval 1", flags, f"--save {folder}"),
        ]
    )
    return folder


def test_an_anneal_takes_both_rates_down_and_can_be_lengthened(saved, tmp_path):
    first = train(ANNEAL, f"--load {saved} --save {tmp_path} --exit-interval 4")
    second = train(ANNEAL, f"--load {tmp_path} --train-iters 8 --seq-length 8")
    records, shares = first.iterations + second.iterations, np.array([6, 4, 3, 2, 1, 0]) / 8
    assert [each.learning_rate for each in records] == pytest.approx(5e-4 * shares)
    assert [each.decoupled_learning_rate for each in records] == pytest.approx(5e-3 * shares)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--finetune", "this run takes none over"),
        ("--min-lr 6e-4", "rate of 0.0005 cannot decay to --min-lr 0.0006"),
        ("--train-iters 2", "leaves no iteration after 2 to anneal in"),
        ("--use-checkpoint-lr-scheduler", "exclude each other"),
    ],
)
def test_an_anneal_without_a_rate_to_decay_is_refused(saved, flags, message):
    with pytest.raises(UserError, match=message):
        train(ANNEAL, f"--load {saved}", flags)


def logs(folder):
    return f"--metrics-file {folder}/metrics.jsonl --tensorboard-dir {folder}/board"


def test_a_branch_that_shares_the_first_runs_logs_says_so(saved, tmp_path):
    def warnings(iteration):
        copy = shutil.copytree(saved, tmp_path / str(iteration))
        flags = f"--load {copy}/iter_000000{iteration} --train-iters 3 --log-level warning"
        return run(["pretrain", *command(ANNEAL, flags, logs(copy))]).count("of another run")

    assert (warnings(1), warnings(2)) == (2, 0)
