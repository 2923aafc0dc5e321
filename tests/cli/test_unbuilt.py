"""A checkout without its extension, beside an installed package or alone."""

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
    """-S hides this environment's own installation."""
    command = [sys.executable, "-S", *words.split()]
    return subprocess.run(command, cwd=checkout, env=environ, capture_output=True, text=True)


@pytest.mark.parametrize("start", STARTS)
def test_it_runs_the_installed_package(start, checkout, tmp_path):
    package = tmp_path / "megatron"
    package.mkdir()
    (package / "_native.py").touch()
    (package / "__init__.py").touch()
    (package / "cli.py").write_text("def main(argv=None): print('installed')")
    shutil.copy(ROOT / "megatron/__main__.py", package)
    assert python(checkout, start, PYTHONPATH=str(tmp_path)).stdout == "installed\n"


@pytest.mark.parametrize("start", STARTS)
def test_alone_it_says_how_to_build(start, checkout):
    (line,) = python(checkout, start).stderr.splitlines()
    assert "not built" in line and "build_ext --inplace" in line
