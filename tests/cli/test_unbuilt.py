"""A checkout without its extension, beside a copy that has one."""

import shutil
import subprocess
import sys

import pytest

from tests.harness import ROOT

STARTS = "pretrain_gpt.py", "tools/convert_checkpoint.py", "-m megatron merge"


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbuilt")
    for name in "megatron", "tools":
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.so"))
    shutil.copy(ROOT / "pretrain_gpt.py", folder)
    return folder


def python(checkout, words, **environ):
    command = [sys.executable, *words.split()]
    return subprocess.run(command, cwd=checkout, env=environ, capture_output=True, text=True)


def assert_refused(done, checkout):
    (line,) = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (1, "")
    assert f"not built for this Python. In {checkout}," in line and "build_ext --inplace" in line


@pytest.mark.parametrize("start", STARTS)
def test_it_says_how_to_build_and_runs_no_installed_copy(start, checkout):
    assert_refused(python(checkout, f"-S {start}", PYTHONPATH=str(ROOT)), checkout)


def test_it_borrows_no_extension_from_an_editable_install(checkout):
    """`make install` puts an import hook in this environment, which offers ROOT's extension."""
    assert_refused(python(checkout, STARTS[0]), checkout)
