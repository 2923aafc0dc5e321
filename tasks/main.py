"""`megatron evaluate`, under the name that Megatron's scripts call."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from megatron.cli import main

    main(["evaluate", *sys.argv[1:]])
