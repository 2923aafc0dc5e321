"""--layout auto in real jobs: other numbers of ranks, and ranks that are left over."""

import json
import subprocess
import sys

import pytest

from megatron.cli import main
from tests.cli.test_launchers import free_port
from tests.harness import command

ONLY_DP = "--tensor-model-parallel-size 1 --pipeline-model-parallel-size 1"


def auto(*flags, without=()):
    """The rig's command, with the micro-batch size left to the planner."""
    words = command("--layout auto --train-iters 4 --log-level info", *flags)
    for name in "--micro-batch-size", *without:
        del words[words.index(name) : words.index(name) + 2]
    return words


def losses(metrics):
    return [json.loads(line)["loss"] for line in metrics.read_text().splitlines()]


def test_a_run_keeps_its_batch_and_losses_on_any_ranks_and_its_flags_repeat_it(tmp_path, capfd):
    main(["pretrain", *command(f"--train-iters 4 --metrics-file {tmp_path}/alone")])
    expected = pytest.approx(losses(tmp_path / "alone"), abs=1e-5)

    files = f"--save {tmp_path}/run --load {tmp_path}/run --metrics-file {tmp_path}/auto"
    main(["pretrain", *auto(files, ONLY_DP, "--nproc 3 --exit-interval 2")])
    main(["pretrain", *auto(files, without=["--global-batch-size"])])
    assert losses(tmp_path / "auto") == expected

    again = f"--unset load save nproc exit-interval --metrics-file {tmp_path}/again"
    main(["pretrain", f"--config={tmp_path}/run/flags.yaml", *again.split()])
    assert losses(tmp_path / "again") == expected
    assert "For 1 CPU rank, --layout auto chose: " in capfd.readouterr().out


def test_a_mixture_keeps_its_losses_under_the_chosen_axes(tmp_path, capfd):
    run = "--num-experts 4 --moe-aux-loss-coeff 0.01 --moe-aux-loss-samples 2 --train-iters 2"
    main(["pretrain", *command(run, f"--log-level info --metrics-file {tmp_path}/alone")])
    assert "2 of 4 a token" in capfd.readouterr().out
    ranks = "--nproc 2 --context-parallel-size 2 --cp-comm-type p2p --expert-model-parallel-size 2"
    main(["pretrain", *auto(run, ranks, f"--metrics-file {tmp_path}/auto --save {tmp_path}/run")])
    assert losses(tmp_path / "auto") == pytest.approx(losses(tmp_path / "alone"), abs=1e-5)
    # Ranks print where the first job of this process did, so their output cannot be captured.
    flags = (tmp_path / "run/flags.yaml").read_text()
    assert "p2p" in flags and "expert-model-parallel-size: 2" in flags


def test_a_new_run_without_a_batch_is_refused(tmp_path):
    flags = auto(f"--nproc 2 --save {tmp_path} --load {tmp_path}", without=["--global-batch-size"])
    with pytest.raises(SystemExit, match="Add --global-batch-size"):
        main(["pretrain", *flags])


def on_nodes(flags, *ranks):
    """The exit status and the output of one torchrun for each node, with so many ranks."""
    launcher = f"-m torch.distributed.run --nnodes {len(ranks)} --master-port {free_port()}"
    nodes = [
        subprocess.Popen(
            [
                sys.executable,
                *launcher.split(),
                f"--node-rank={node}",
                f"--nproc-per-node={count}",
                "-m",
                "megatron",
                "pretrain",
                *flags,
            ],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for node, count in enumerate(ranks)
    ]
    outputs = [node.communicate()[0] for node in nodes]
    return [node.returncode for node in nodes], "".join(outputs)


@pytest.mark.slow
def test_unequal_nodes_reach_one_choice():
    """Alone, the second node would not think of TP 2."""
    flags = auto("--global-batch-size 1 --pipeline-model-parallel-size 1")
    statuses, output = on_nodes(flags, 2, 1)
    assert statuses == [0, 0], output
    assert output.count("chose: --tensor-model-parallel-size 2") == 1
    assert output.count("leaves rank 2 idle") == 1


@pytest.mark.slow
def test_an_idle_node_ends_quietly_when_the_working_one_fails(tmp_path):
    flags = auto(ONLY_DP, f"--global-batch-size 1 --data-path {tmp_path}/absent")
    statuses, output = on_nodes(flags, 1, 1)
    assert statuses[0] == 1 and output.count("megatron: error") == 1, output
