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
#: The versions that `make` installs.
CURRENT, OLDER = "0.16.1", "0.13.1"


def site(version=CURRENT):
    return Path(sys.prefix, f"megatron-core-{version}")


def run(script, *arguments, version=CURRENT):
    """Run the file `script` under megatron-core, and return what it printed."""
    if not (site(version) / ".installed").exists():
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up(f"there is no {site(version)}: `make test-slow` installs it")
    variables = {
        "PYTHONPATH": f"{site(version)}{os.pathsep}{ROOT}",
        "TORCHDYNAMO_DISABLE": "1",  # It would spend most of a test compiling small functions.
    }
    result = subprocess.run(
        [sys.executable, "-P", script, *map(str, arguments)],
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout
