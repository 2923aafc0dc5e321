import json
import os
import shutil
import subprocess
import sys

import pytest

from megatron import UserError
from megatron.config.launch import is_first_on_machine
from tests.config.test_slurm import ONE_TASK_A_NODE, TASK, TORCHRUN, numbers, place
from tests.harness import ROOT, command, train


def open_mpi(*values):
    names = "RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"
    return {f"OMPI_COMM_WORLD_{n}": str(value) for n, value in zip(names, values, strict=True)}


MPICH = {"PMI_RANK": "3", "PMI_SIZE": "4", "MPI_LOCALRANKID": "3", "MPI_LOCALNRANKS": "4"}


@pytest.mark.parametrize("environ", [open_mpi(3, 4, 3, 4), MPICH])
@pytest.mark.parametrize("of_daemon", [{}, TASK | ONE_TASK_A_NODE | {"SLURM_LOCALID": "0"}])
def test_the_processes_of_mpirun_are_one_job(environ, of_daemon):
    assert numbers(place(environ | of_daemon)) == (3, 4, 3, 4)
    assert not is_first_on_machine(environ | of_daemon)


def test_other_launchers_keep_their_own_variables():
    assert numbers(place(TASK | {"PMI_RANK": "26", "PMI_SIZE": "28"})) == (26, 28, 2, 4)
    assert numbers(place(open_mpi(3, 4, 0, 1) | TORCHRUN)) == (29, 32, 5, 8)


def test_several_machines_meet_at_the_address_given():
    address = {"MASTER_ADDR": "gpu01", "MASTER_PORT": "6000"}
    assert place(open_mpi(3, 4, 1, 2) | address).address == ("gpu01", 6000)


@pytest.mark.parametrize(
    ("environ", "flags", "message"),
    [
        (open_mpi(3, 4, 1, 2), {}, "-x MASTER_ADDR"),
        (open_mpi(3, 4, 3, 4), {"nproc": 2}, "Drop --nproc"),
        (open_mpi(3, 4, 3, 4) | {"RANK": "0"}, {}, "mpirun makes it 3"),
        (open_mpi(3, 4, 3, 4) | TORCHRUN, {}, "needs 1 launcher"),
        ({"OMPI_COMM_WORLD_SIZE": "4"}, {}, "OMPI_COMM_WORLD_RANK is empty or unset"),
    ],
)
def test_what_would_be_several_runs_is_refused(environ, flags, message):
    with pytest.raises(UserError, match=message):
        place(environ, **flags)


@pytest.mark.skipif(not shutil.which("ompi_info"), reason="needs Open MPI")
def test_a_real_mpirun_trains_the_run_of_one_process(tmp_path):
    flags = command(f"--train-iters 2 --tensor-model-parallel-size 2 --metrics-file {tmp_path}/m")
    as_root = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    mpirun = "mpirun", "--oversubscribe", "-n", "2", sys.executable, ROOT / "pretrain_gpt.py"
    subprocess.run([*mpirun, *flags], env=os.environ | as_root, check=True)
    losses = [json.loads(row)["loss"] for row in (tmp_path / "m").read_text().splitlines()]
    assert losses == pytest.approx(train("--train-iters 2").losses, rel=1e-5)
