"""`python -m tests.null_gpu COMMAND...` runs a command on the null GPU."""

import os
import sys

from tests.null_gpu.build import environment, obstacle

if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
    sys.exit(sys.modules[__package__].__doc__)
if reason := obstacle():
    sys.exit(f"There is no null GPU here: {reason}.")
command = sys.argv[1:]
if command[0] == "megatron":  # This checkout's, whether or not one is installed.
    command[0:1] = sys.executable, "-m", "megatron"
os.execvpe(command[0], command, environment())
