"""The batch scripts, with stand-ins for SLURM's commands and for `megatron`."""

import json
import os
import re
import subprocess

import pytest

from megatron.cli import main
from megatron.config.commands import BandwidthConfig, DoctorConfig, VerifyConfig
from megatron.config.flags.command_line import read_request, read_request_with
from megatron.config.flags.parser import parse_flags
from megatron.config.preprocess import PreprocessConfig
from tests.harness import ROOT

SCRIPTS = ROOT / "examples/slurm"
AWKWARD = "a b $(exit 1) *'"
STAND_IN = '#!/bin/sh\nprintf "%s\\t" "${0##*/}" "$@"; echo; exit "${STATUS:-0}"\n'


def gpus(script):
    asked = dict(re.findall(r"^#SBATCH --([\w-]+)=(\d+)$", script.read_text(), re.MULTILINE))
    return int(asked["nodes"]) * int(asked["gpus-per-node"])


def commands_of(script, folder, **variables):
    for name in "srun", "scontrol", "scancel", "megatron":
        (folder / name).write_text(STAND_IN)
        (folder / name).chmod(0o755)
    names = "JOB_ID JOB_NUM_NODES NTASKS CPUS_PER_TASK CPUS_ON_NODE GPUS_ON_NODE ARRAY_TASK_COUNT"
    environ = {f"SLURM_{name}": "16" for name in names.split()} | {
        "SLURM_ARRAY_TASK_ID": "3",
        "SLURM_JOB_USER": "me",
        "SLURM_JOB_NAME": "gpt",
        "SLURMD_NODENAME": "gpu01",
        "PATH": f"{folder}:{os.environ['PATH']}",
    }
    done = subprocess.run(
        ["bash", script], cwd=folder, env=environ | variables, capture_output=True, text=True
    )
    assert done.stderr == ""
    return [line.split("\t")[:-1] for line in done.stdout.splitlines() if "\t" in line]


def megatron_commands(script, folder, **variables):
    tails = [
        words[words.index("megatron") + 1 :]
        for words in commands_of(script, folder, **variables)
        if "megatron" in words
    ]
    return {name: flags for name, *flags in tails}


def on_all_gpus(script):
    return {"WORLD_SIZE": str(gpus(script)), "RANK": "0", "MASTER_ADDR": "a", "MASTER_PORT": "1"}


@pytest.mark.parametrize(
    ("name", "topology"),
    [
        ("one_node", "TP 1 x PP 1 x DP 8"),
        ("gpt_6.7b", "TP 1 x PP 2 x DP 16"),
        ("gpt_175b", "TP 8 x PP 8 x DP 8"),
        ("qwen3_30b_a3b", "TP 1 x PP 2 x DP 16, EP 8"),
        ("llama_8b_128k", "TP 2 x CP 8 x PP 1 x DP 2"),
    ],
)
def test_a_training_script_parses_with_no_flag_to_spare(name, topology, tmp_path):
    script = SCRIPTS / f"{name}.sbatch"
    flags = megatron_commands(script, tmp_path, RUN=AWKWARD)["pretrain"]
    request = read_request(flags, on_all_gpus(script))
    assert (str(request.topology), request.notices) == (topology, ())
    assert str(request.config.checkpoint.save) == f"{AWKWARD}/checkpoints"


@pytest.mark.parametrize(
    ("name", "vocab_size", "parameters"),
    [("qwen3_30b_a3b", 151_936, 30_532_122_624), ("llama_8b_128k", 128_256, 8_030_261_248)],
)
def test_an_open_model_has_its_size_and_fits(name, vocab_size, parameters, tmp_path, capsys):
    script = SCRIPTS / f"{name}.sbatch"
    flags = megatron_commands(script, tmp_path)["pretrain"]
    main(["plan", *flags, f"--vocab-size={vocab_size}", f"--world-size={gpus(script)}", "--json"])
    facts = json.loads(capsys.readouterr().out)
    assert facts["fits"] and facts["parameters_without_padding"] == parameters


def test_the_script_for_any_nodes_uses_every_gpu_of_each_number(tmp_path, capsys):
    flags = megatron_commands(SCRIPTS / "any_nodes.sbatch", tmp_path)["pretrain"]
    assert read_request(flags, {}).notices == ()
    for nodes in 2, 7:
        main(["plan", *flags, "--vocab-size=50257", f"--world-size={8 * nodes}", "--json"])
        printed = capsys.readouterr()
        assert json.loads(printed.out)["fits"] and "idle" not in printed.err


def test_the_check_of_a_cluster_parses(tmp_path):
    script = SCRIPTS / "check_cluster.sbatch"
    flags, environ = megatron_commands(script, tmp_path), on_all_gpus(script)
    assert next(iter(flags)) == "doctor"
    assert parse_flags("doctor", DoctorConfig, flags["doctor"]).report.name == "doctor-16.json"
    links = parse_flags("bandwidth", BandwidthConfig, flags["bandwidth"])
    verify, _ = read_request_with("verify", VerifyConfig, flags["verify"], environ)
    train = read_request(flags["pretrain"], environ)
    assert links.parallel.topology(16) == verify.topology == train.topology
    assert verify.notices == train.notices == ()


def test_the_job_array_parses(tmp_path):
    flags = megatron_commands(SCRIPTS / "preprocess.sbatch", tmp_path, INPUT=AWKWARD)["preprocess"]
    config = parse_flags("preprocess", PreprocessConfig, flags)
    assert (config.part, config.inputs.input, config.unused_flags()) == ((3, 16), (AWKWARD,), [])


@pytest.mark.parametrize(
    ("name", "if_finished", "if_interrupted"),
    [
        ("one_node", [], ["scontrol"]),
        ("gpt_175b", [], ["scontrol"]),
        ("any_nodes", [], ["scontrol"]),
        ("qwen3_30b_a3b", [], ["scontrol"]),
        ("llama_8b_128k", [], ["scontrol"]),
        ("gpt_6.7b", ["scancel"], []),
    ],
)
def test_what_follows_a_run_depends_on_how_it_ended(name, if_finished, if_interrupted, tmp_path):
    def after_srun(status):
        commands = commands_of(SCRIPTS / f"{name}.sbatch", tmp_path, RUN=".", STATUS=status)
        return [words[0] for words in commands[1:]]

    assert (after_srun("0"), after_srun("1")) == (if_finished, [])
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints/interrupted").touch()
    assert (after_srun("0"), after_srun("1")) == (if_interrupted, [])
