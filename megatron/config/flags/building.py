"""Builds a Config from one flat mapping of field names, and finds all that is wrong with it."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from dataclasses import MISSING
from typing import Any, TypeVar

from megatron.config.errors import Problems, collecting
from megatron.config.fields import Config, flag_name, section_of, value_problem

C = TypeVar("C", bound=Config)


def build_config(config: type[C], given: Mapping[str, Any]) -> C:
    """Make a Config, sections included, from one flat mapping of field names."""
    problems = _omissions(config, given, ())
    if (built := _build(config, given, (), problems)) is None:
        raise Problems(*problems)
    return built


def config_problems(
    config: type[Config],
    given: Mapping[str, Any],
    doubtful: Collection[str] = (),
    *,
    only_values: bool = False,
) -> list[str]:
    """What `build_config` would raise, without what may follow from the `doubtful` fields."""
    if only_values:
        doubtful = field_names(config)
    problems = _omissions(config, given, doubtful)
    _build(config, given, doubtful, problems)
    return problems


def field_names(config: type[Config]) -> list[str]:
    """The names of a Config's fields, with those of its sections."""
    return [field.name for field in _flag_fields(config)]


def _flag_fields(config: type[Config]) -> Iterator[dataclasses.Field[Any]]:
    for field in dataclasses.fields(config):
        yield from _flag_fields(inner) if (inner := section_of(field)) else [field]


def _omissions(
    config: type[Config], given: Mapping[str, Any], doubtful: Collection[str]
) -> list[str]:
    attempted = dict.fromkeys(doubtful, True) | dict(given)
    missing = [
        field.name.upper() if field.metadata["flag"].positional else flag_name(field.name)
        for field in _flag_fields(config)
        if field.default is MISSING and field.name not in attempted
    ]
    problem = f"add the required {', '.join(missing)}."
    if "--num-layers" in missing and "load" in given:
        problem += " --pretrained-checkpoint takes the shape from a model, but --load does not."
    return [problem] * bool(missing) + config.omissions(attempted)


def _build(
    config: type[C], given: Mapping[str, Any], doubtful: Collection[str], problems: list[str]
) -> C | None:
    """A section that cannot be made still has its values checked, and so have its neighbours."""
    values, is_whole = {}, True
    for field in dataclasses.fields(config):
        if inner := section_of(field):
            values[field.name] = _build(inner, given, doubtful, problems)
            is_whole &= values[field.name] is not None
        elif field.name in given:
            values[field.name] = given[field.name]
        is_whole &= field.name not in doubtful
        is_whole &= field.name in values or field.default is not MISSING
    if is_whole:
        with collecting(problems):
            return config(**values)
        return None
    fields = (field for field in dataclasses.fields(config) if field.name in values)
    problems += filter(None, (value_problem(field, values[field.name]) for field in fields))
    return None
