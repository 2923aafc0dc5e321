import json
import shlex

import pytest

from megatron.cli import main


@pytest.fixture
def plan(capsys):
    def run(*flags):
        main(["plan", *shlex.split(" ".join(flags))])
        printed = capsys.readouterr()
        return json.loads(printed.out) if "--json" in flags else printed.out + printed.err

    return run
