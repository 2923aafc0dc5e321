"""The shipped batch scripts on a real SLURM. `make test-cluster` runs this.

They are made small as a user would: by options before the script's name, and flags after it.
"""

import json
import re
import shlex

import pytest

from megatron.cli import main
from tests.data.helpers import real_text, write_gpt2, write_jsonl
from tests.slurm.cluster import NODES, wait_until
from tests.slurm.test_scripts import SCRIPTS

pytestmark = pytest.mark.cluster

TWO_TASKS = "--ntasks-per-node=2", "--gpus-per-node=2", "--cpus-per-task=1"
MODEL = shlex.split("""
    --num-layers 2 --hidden-size 32 --num-attention-heads 4 --seq-length 16
    --max-position-embeddings 16 --global-batch-size 8 --device cpu
""")
TINY = *MODEL, "--micro-batch-size=2"
TOKENIZER = "--vocab-file", "vocab.json", "--merge-file", "merges.txt"


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch):
    """The files that the scripts look for by default."""
    monkeypatch.chdir(tmp_path)
    write_gpt2(tmp_path)
    (tmp_path / "raw").mkdir()
    write_jsonl(tmp_path / "raw/text.jsonl", real_text())
    flags = "--input raw/text.jsonl --append-eod --output-prefix corpus"
    main(["preprocess", *flags.split(), *TOKENIZER])


def losses(metrics):
    lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
    return [(row["iteration"], row["loss"]) for row in map(json.loads, lines)]


def test_a_signalled_job_saves_requeues_and_ends_with_the_same_losses(slurm, tmp_path):
    def submit(name):
        flags = *TINY, "--train-iters=400", "--eval-iters=1", f"--metrics-file={name}.jsonl"
        return slurm.submit(*TWO_TASKS, SCRIPTS / "one_node.sbatch", *flags, RUN=name)

    job = submit("signalled")
    wait_until(lambda: losses(tmp_path / "signalled.jsonl"))
    slurm.run("scancel", "--signal=USR1", job)  # what --signal does near the time limit
    straight = submit("straight")
    slurm.wait_until_idle()
    ends = [(each["JobState"], each["Restarts"]) for each in map(slurm.show, (job, straight))]
    assert ends == [("COMPLETED", "1"), ("COMPLETED", "0")]
    assert len(losses(tmp_path / "straight.jsonl")) == 400
    assert losses(tmp_path / "signalled.jsonl") == losses(tmp_path / "straight.jsonl")


def test_a_job_that_loses_one_of_two_nodes_ends_with_the_same_losses(slurm, tmp_path):
    def submit(name, nodes):
        flags = *MODEL, "--train-iters=150", "--save-interval=10", f"--metrics-file={name}.jsonl"
        script = f"--nodes={nodes}", "--gpus-per-node=2", SCRIPTS / "any_nodes.sbatch"
        return slurm.submit(*script, *flags, RUN=name, OMP_NUM_THREADS="1")

    job = submit("shrunk", "1-2")
    wait_until(lambda: len(losses(tmp_path / "shrunk.jsonl")) > 25)
    slurm.run("scontrol", "update", f"NodeName={NODES[1]}", "State=DOWN", "Reason=lost")
    try:
        slurm.wait_until_idle()
    finally:
        slurm.run("scontrol", "update", f"NodeName={NODES[1]}", "State=RESUME")
    end = slurm.show(job)
    assert (end["JobState"], end["Restarts"], end["NodeList"]) == ("COMPLETED", "1", NODES[0])
    output = (tmp_path / f"gpt-any-nodes-{job}.out").read_text()
    assert re.findall(r"For (\d) CPU ranks, --layout auto chose", output) == ["4", "2"]
    assert "Resuming from" in output

    submit("straight", "1")
    slurm.wait_until_idle()
    shrunk, straight = (dict(losses(tmp_path / f"{name}.jsonl")) for name in ("shrunk", "straight"))
    assert len(straight) == 150
    assert shrunk == pytest.approx(straight, abs=1e-3)  # The script trains in bf16.


def test_an_idle_node_does_not_end_an_srun_that_waits_only_a_second(slurm, tmp_path):
    sizes = "--tensor-model-parallel-size=1", "--pipeline-model-parallel-size=1"
    run = "--mock-data", "--vocab-size=101", "--lr=1e-3", "--train-iters=300", "--metrics-file=m"
    flags = *MODEL, *sizes, *run, "--layout=auto", "--global-batch-size=2"
    srun = "srun", "--wait=1", "--kill-on-bad-exit", "--nodes=2", *TWO_TASKS
    assert "leaves ranks 2-3 idle" in slurm.run(*srun, "megatron", "pretrain", *flags)
    assert len(losses(tmp_path / "m")) == 300


def test_the_scripts_own_signal_comes_five_minutes_before_the_time_limit(slurm, tmp_path):
    job = slurm.submit(*TWO_TASKS, SCRIPTS / "one_node.sbatch", *TINY, "--metrics-file=m", RUN=".")
    wait_until(lambda: losses(tmp_path / "m"))
    slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=5")
    wait_until(lambda: slurm.show(job)["Restarts"] == "1")
    assert "a signal asked for it" in (tmp_path / f"gpt-1.3b-{job}.out").read_text()


def test_a_cancelled_job_saves_and_stays_cancelled(slurm, tmp_path):
    job = slurm.submit(*TWO_TASKS, SCRIPTS / "one_node.sbatch", *TINY, "--metrics-file=m", RUN=".")
    wait_until(lambda: losses(tmp_path / "m"))
    slurm.run("scancel", job)
    slurm.wait_until_idle()
    assert (slurm.show(job)["JobState"], slurm.show(job)["Restarts"]) == ("CANCELLED", "0")
    last, _ = losses(tmp_path / "m")[-1]
    assert (tmp_path / f"checkpoints/iter_{last:07}/manifest.json").exists()


def test_a_chain_of_torchruns_outlasts_the_time_limit_and_obeys_the_kill_switch(slurm, tmp_path):
    options = "--nodes=2", "--gpus-per-node=1", "--cpus-per-task=1", "--time=1"
    flags = *TINY, "--train-samples=800_000", "--eval-iters=1", "--metrics-file=m"
    chain = [slurm.submit(*options, SCRIPTS / "gpt_6.7b.sbatch", *flags, RUN=".") for _ in range(3)]
    wait_until(lambda: slurm.show(chain[1])["JobState"] == "RUNNING")
    first_part = len(losses(tmp_path / "m"))
    wait_until(lambda: len(losses(tmp_path / "m")) > first_part)
    (tmp_path / "stop").touch()
    slurm.wait_until_idle()
    assert [slurm.show(job)["JobState"] for job in chain] == ["COMPLETED", "COMPLETED", "CANCELLED"]
    iterations = [iteration for iteration, _ in losses(tmp_path / "m")]
    assert first_part and iterations == list(range(1, len(iterations) + 1))


def test_the_job_array_gives_the_bytes_of_a_serial_run(slurm, tmp_path):
    array = slurm.submit("--array=0-2", "--cpus-per-task=2", SCRIPTS / "preprocess.sbatch")
    merge = "megatron merge --input shards --output-prefix merged"
    slurm.submit(f"--dependency=afterok:{array}", "--kill-on-invalid-dep=yes", "--wrap", merge)
    slurm.wait_until_idle()
    assert len(list(tmp_path.glob("shards/*.bin"))) == 3
    for ending in "bin", "idx":
        serial = tmp_path / f"corpus_text_document.{ending}"
        assert (tmp_path / f"merged.{ending}").read_bytes() == serial.read_bytes()


def test_the_check_of_a_cluster_passes_on_two_nodes(slurm, tmp_path):
    script = SCRIPTS / "check_cluster.sbatch"
    job = slurm.submit("--wait", *TWO_TASKS, script, *TINY, "--vocab-size=101", MEGABYTES="4")
    output = (tmp_path / f"check-cluster-{job}.out").read_text()
    assert re.findall(r"^(\w+) +\d+ +all-reduce +\d", output, re.MULTILINE) == ["TP", "PP", "all"]
    assert len(re.findall(r"^rank \d on .* tokens/s$", output, re.MULTILINE)) == 4
    assert "TP 2 x PP 2 x DP 1 matches one process" in output
    assert len(re.findall(r"^ iteration .* TFLOPs", output, re.MULTILINE)) == 4
