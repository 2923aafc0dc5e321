import os
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.slurm.cluster import PROGRAMS, running_cluster


@pytest.fixture(scope="session")
def daemons():
    if missing := [name for name in PROGRAMS if not shutil.which(name)]:
        pytest.skip(f"needs {', '.join(missing)}: apt install slurm-wlm munge iproute2")
    if os.geteuid() != 0:
        pytest.skip("needs root, for SLURM's daemons and their namespaces")
    # munged wants a short path that everyone can follow, which pytest's folders are not.
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder:
        Path(folder).chmod(0o755)
        with running_cluster(Path(folder)) as cluster:
            yield cluster


@pytest.fixture
def slurm(daemons, tmp_path):
    daemons.cwd = tmp_path
    yield daemons
    daemons.cancel_all()
    for output in sorted(tmp_path.glob("*.out")):
        print(f"{output.name}:\n{output.read_text()}")  # pytest shows it after a failure
