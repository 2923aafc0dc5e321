"""Pitfall: native dependency. The demo runs from a wheel, elsewhere, with no compiler at hand."""

import math
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig

import pytest

from megatron import _native
from tests.cli.test_launchers import heed_signals
from tests.harness import ROOT


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The environment of a `megatron` command that was installed from a wheel."""
    folder = tmp_path_factory.mktemp("wheel")
    ignored = shutil.ignore_patterns(
        ".*", "*.so", "*.egg-info", "build", "rlhf-example", "__pycache__", "megatron-demo"
    )
    source = shutil.copytree(ROOT, folder / "source", ignore=ignored)
    # `make install` has just compiled these sources. setuptools takes that for up to date.
    built = source / f"build/lib.{sysconfig.get_platform()}-{sys.implementation.cache_tag}/megatron"
    built.mkdir(parents=True, exist_ok=True)
    shutil.copy(_native.__file__, built)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps"]
    subprocess.run([*pip, "--no-build-isolation", "--target", folder / "site", source], check=True)
    shutil.rmtree(source)
    return os.environ | {"PATH": str(folder / "site/bin"), "PYTHONPATH": str(folder / "site")}


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_demo_runs_from_a_wheel_and_survives_an_interruption(installed, tmp_path):
    where = [sys.executable, "-c", "import megatron._native as n; print(n.__file__)"]
    options = {"env": installed, "cwd": tmp_path, "text": True}
    assert subprocess.check_output(where, **options).startswith(installed["PYTHONPATH"])

    demo = ["megatron", "demo", "--train-iters", "8"]
    with subprocess.Popen(
        demo, stdout=subprocess.PIPE, preexec_fn=heed_signals, **options
    ) as interrupted:
        assert any("successfully saved" in line for line in interrupted.stdout)
        interrupted.send_signal(signal.SIGINT)
        interrupted.communicate()
    done = subprocess.run(demo, capture_output=True, **options)
    assert (interrupted.returncode, done.returncode, done.stderr) == (130, 0, "")
    commands = re.findall(r"^\$ megatron (\S+)", done.stdout, re.M)
    assert commands == ["train-tokenizer", "preprocess", "pretrain", "generate"]
    assert "Resuming from checkpoints/iter_000000" in done.stdout and "PP 2" in done.stdout
    assert re.search(r"^def main\(.", done.stdout, re.M | re.S)
    assert float(re.findall(r"lm loss value: (\S+)", done.stdout)[-1]) < math.log(2048) - 0.5
    assert (tmp_path / "megatron-demo/checkpoints/iter_0000008/tokenizer/tokenizer.model").exists()
