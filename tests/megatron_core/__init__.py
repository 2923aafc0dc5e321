"""NVIDIA's megatron-core, as an oracle.

Its package is named `megatron` too, so it runs in processes of its own. The scripts that run there
can import `tests.megatron_core`, but nothing that imports our `megatron`.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
#: Where `make` installs it.
SITE = Path(sys.prefix, "megatron-core")


def is_installed():
    return (SITE / "megatron/__init__.py").exists()


def environment():
    """The variables under which `python -P` finds megatron-core as `megatron`."""
    return {"PYTHONPATH": f"{SITE}{os.pathsep}{ROOT}"}


def run(script, *arguments):
    """Run the file `script` under megatron-core, and return what it printed."""
    if not is_installed():
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up(f"megatron-core is not in {SITE}: `make test` installs it")
    result = subprocess.run(
        [sys.executable, "-P", script, *map(str, arguments)],
        # It would spend most of a test compiling its activation functions.
        env=os.environ | environment() | {"TORCHDYNAMO_DISABLE": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout
