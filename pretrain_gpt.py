"""`megatron pretrain`, under the name that Megatron's scripts call."""

import sys

from megatron.cli import main

if __name__ == "__main__":
    main(["pretrain", *sys.argv[1:]])
