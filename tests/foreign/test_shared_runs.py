"""Runs that BigScience's code saved at iteration 6 go on along the losses that it logged."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from megatron.cli import main
from tests import harness
from tests.harness import ROOT, layout, train

SHARED = ROOT.parent / "shared/data/foreign"
pytestmark = pytest.mark.skipif(not SHARED.is_dir(), reason="../shared/data/foreign is absent")


@pytest.fixture
def runs(tmp_path, monkeypatch):
    copy = shutil.copytree(SHARED, tmp_path / "copy", copy_function=shutil.copyfile)
    for folder in filter(lambda path: path.is_dir(), [copy, *copy.rglob("*")]):
        folder.chmod(0o755)
    monkeypatch.chdir(copy)
    monkeypatch.setattr(harness, "command", lambda *flags: " ".join(flags).split())
    return json.loads((copy / "runs.json").read_text())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("name", "ranks", "tolerance"),
    [
        ("deepspeed-zero1", layout(pp=2), 1e-5),
        ("deepspeed-bf16", layout(tp=2), 1e-3),
        ("deepspeed-swiglu", layout(dp=2), 1e-5),
        ("megatron-legacy", layout(tp=4), 1e-5),
    ],
)
def test_a_run_goes_on_under_another_layout(name, ranks, tolerance, runs, tmp_path):
    logged, before = runs[name], contents(tmp_path)
    run = train(logged["flags"], f"--load {name} --keep-last 1 --log-level error", ranks)
    assert run.losses == pytest.approx(logged["losses"][6:], abs=tolerance)
    if logged["grad_norms"]:
        assert run.norms == pytest.approx(logged["grad_norms"][6:], abs=6e-4 + 10 * tolerance)
    assert before.items() <= contents(tmp_path).items()
    assert (tmp_path / "copy" / name / "iter_0000012" / "manifest.json").exists()


def test_the_model_generates_and_exports_with_the_tokenizer_that_it_names(runs, capsys):
    main(["convert", "--load", "deepspeed-zero1", "--to-hf", "out"])
    capsys.readouterr()
    tokenizer = AutoTokenizer.from_pretrained("out")
    prompt = tokenizer.decode([10, 20, 30])
    flags = "generate --load deepspeed-zero1 --greedy --max-new-tokens 6 --prompt"
    main([*flags.split(), prompt])
    ids = torch.tensor([tokenizer.encode(prompt)])
    theirs = AutoModelForCausalLM.from_pretrained("out").generate(ids, max_new_tokens=6)
    expected = tokenizer.decode(theirs[0, ids.shape[1] :], skip_special_tokens=True)
    assert expected and expected in capsys.readouterr().out
