"""Every package that is imported is declared, so that none arrives by luck with another."""

import ast
import re
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
OURS = {"megatron", "tests", "benchmarks", "docs", "examples"}
#: The modules that are not named as their packages are.
PACKAGES = {"yaml": "pyyaml", "backports": "backports_zstd"}


def declared(extras):
    """The packages that `pip install megatron3d[extras]` asks for."""
    requirements = [each for extra in extras for each in PROJECT["optional-dependencies"][extra]]
    names = set()
    for requirement in [*PROJECT["dependencies"], *requirements]:
        name, more = re.match(r"([\w.-]+)(?:\[(.*?)\])?", requirement).groups()
        is_ours = name == PROJECT["name"]
        names |= declared(more.split(",")) if is_ours else {re.sub("[.-]", "_", name.lower())}
    return names


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(
            ("import_extra", "importorskip")
        ):
            yield from (each.value for each in node.args[:1] if isinstance(each, ast.Constant))


@pytest.mark.parametrize(
    ("folder", "extras", "with_torch"),
    [
        # torch's CUDA builds bring the version of Triton that they need.
        ("megatron", ["corpora", "plots", "tasks", "wandb"], {"triton"}),
        ("examples", ["plots"], set()),
        ("tests", ["dev"], set()),
        ("benchmarks", ["bench", "dev"], set()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_import_is_declared(folder, extras, with_torch):
    known = declared(extras) | with_torch | OURS | sys.stdlib_module_names
    users = {
        module.partition(".")[0]: str(path.relative_to(ROOT))
        for path in (ROOT / folder).rglob("*.py")
        for module in imported(path)
    }
    assert "torch" in users
    assert {name: at for name, at in users.items() if PACKAGES.get(name, name) not in known} == {}
