"""Files of flags, in YAML or TOML: reading them for --config, and writing one that repeats a run.

A value is kept as its text and read as the command line's would be. YAML's own guesses would make
1e-4 a string, 010 eight and `no` false.
"""

import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from megatron.config.errors import UserError, explain

_LARGEST_FILE = 1 << 24
_MOST_KEYS = 5000
_DEEPEST_SECTION = 8
_NULLS = "", "~", "null", "Null", "NULL"

#: One text, a list of them, or None for a key without a value.
Value = str | list[str] | None


def read_text(flag: str, path: Path) -> str:
    """The text of a file that stands for some of a command line."""
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_FILE + 1)
        if len(content) > _LARGEST_FILE:
            raise UserError(f"{flag} {path} is over 16 MiB, so it holds no flags. Check the path.")
        return content.decode("utf-8-sig")
    except OSError as error:
        raise UserError(f"{flag} {explain(error)}") from None
    except UnicodeDecodeError:
        raise UserError(f"{flag} {path} is not UTF-8 text. Save it as that.") from None


def read_flag_file(path: Path) -> list[tuple[str, Value]]:
    """Its keys and values in order. Sections only group them, so their names are dropped."""
    text, is_toml = read_text("--config", path), path.suffix.lower() == ".toml"
    try:
        # Composing stops at YAML's nodes, so a tag builds nothing and an alias copies nothing.
        root = tomllib.loads(text) if is_toml else yaml.compose(text, yaml.BaseLoader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        kind = "TOML" if is_toml else "YAML"
        raise UserError(f"{path} is not valid {kind}: {_in_one_line(error)}. Mend it.") from None
    if not isinstance(root, dict | yaml.MappingNode):
        raise UserError(
            f"{path} must have a line like `num-layers: 24` for each flag. A TOML file's name must "
            "end in .toml."
        )
    entries, size = [], 0
    for count, (key, node) in enumerate(_walk(path, root)):
        if not isinstance(node, dict | yaml.MappingNode):
            entries.append((key, value := _value(path, key, node)))
            size += len(key) + sum(len(word) + 1 for word in _words(value))
        if count > _MOST_KEYS or size > _LARGEST_FILE:
            raise UserError(f"{path} holds far more than any command, aliases counted. Check it.")
    return entries


def as_yaml(flags: Mapping[str, Any]) -> str:
    """The text from which `read_flag_file` gets these fields' values back."""
    plain = {name.replace("_", "-"): _plain(flags[name]) for name in sorted(flags)}
    return yaml.safe_dump(plain, allow_unicode=True, width=_LARGEST_FILE)


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [*map(_plain, value)]
    return str(value) if isinstance(value, Path) else value


def _walk(path: Path, section: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    if depth > _DEEPEST_SECTION:
        raise UserError(f"{path} nests deeper than {_DEEPEST_SECTION} sections. Flatten it.")
    for key, node in section.items() if isinstance(section, dict) else section.value:
        yield _text(path, "a key", key), node
        if isinstance(node, dict | yaml.MappingNode):
            yield from _walk(path, node, depth + 1)


def _value(path: Path, key: str, node: Any) -> Value:
    items = node.value if isinstance(node, yaml.SequenceNode) else node
    if isinstance(items, list):
        return [_text(path, key, item) for item in items]
    text = _text(path, key, node)
    return None if text in _NULLS and isinstance(node, yaml.ScalarNode) and not node.style else text


def _text(path: Path, key: str, node: Any) -> str:
    if isinstance(node, list | dict | yaml.CollectionNode):
        raise UserError(
            f"in {path}, {key} has a list or a section where a text belongs. Flatten it, or put "
            "the text in quotes."
        )
    if isinstance(node, yaml.ScalarNode):
        if not node.tag.startswith("tag:yaml.org,2002:") or "/" in node.tag:
            raise UserError(f"in {path}, {key} has the tag {node.tag}. Write a plain value.")
        return str(node.value)
    return str(node).lower() if isinstance(node, bool) else str(node)


def _words(value: Value) -> list[str]:
    return [value] if isinstance(value, str) else value or []


def _in_one_line(error: Exception) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        return f"{error.problem}, in line {error.problem_mark.line + 1}"
    return "it nests too deeply" if isinstance(error, RecursionError) else str(error).split("\n")[0]
