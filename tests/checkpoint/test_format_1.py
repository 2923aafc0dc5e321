"""Runs that the first release stopped at iteration 3 go on as it would have gone on itself.

format_1_posttrain/ is kept as that release wrote it. Never make it anew. Its runs.json has each
command, with the losses of the uninterrupted run.
"""

import contextlib
import json
import shutil

import pytest

from megatron.cli import main
from megatron.training import loop
from megatron.training.reports import Report
from tests.harness import ROOT

STORED = ROOT / "tests/checkpoint/format_1_posttrain"
RUNS = json.loads((STORED / "runs.json").read_text())


@pytest.fixture
def resume(tmp_path, monkeypatch):
    """Runs a stored command in a copy of the folder. Returns its losses and validation losses."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "runs"))

    def run(name, flags=""):
        losses, evaluations = [], []

        class Recorder(Report):
            def iteration(self, record):
                losses.append(record.stats.loss)

            def evaluation(self, record):
                evaluations.append(record.loss)

        monkeypatch.setattr(loop, "open_reports", lambda *_: contextlib.nullcontext([Recorder()]))
        main(f"{RUNS[name]['command']} {flags}".split())
        return losses, evaluations

    return run


@pytest.mark.parametrize("name", RUNS)
def test_a_stopped_run_follows_its_curve_through_two_more_jobs(name, resume):
    first, second = resume(name, "--exit-interval 7"), resume(name)
    assert first[0] + second[0] == pytest.approx(RUNS[name]["losses"][3:], rel=1e-4)
    expected = [loss for _, loss in RUNS[name]["evaluations"]]
    assert first[1] + second[1] == pytest.approx(expected, rel=1e-4)


def test_a_stopped_run_takes_no_other_reference(resume):
    shutil.copytree("sft", "other")
    with pytest.raises(SystemExit, match=r"--pretrained-checkpoint of .* was base, not other"):
        resume("dpo", "--pretrained-checkpoint other")
    shutil.copytree("sft/iter_0000003", "base/iter_0000003", copy_function=shutil.copy)
    with pytest.raises(SystemExit, match="has gained iter_0000003 since"):
        resume("dpo")
    losses, _ = resume("dpo", "--pretrained-checkpoint base/iter_0000002")
    assert losses == pytest.approx(RUNS["dpo"]["losses"][3:], rel=1e-4)
