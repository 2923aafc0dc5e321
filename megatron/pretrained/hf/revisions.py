"""Pins each model that a command names on the Hub to one commit.

A branch means its latest commit only when a run starts. From then on it means that one.
"""

import contextlib
from collections.abc import Mapping
from typing import Any

from megatron.checkpoint.choice import choose_checkpoint
from megatron.config.errors import UserError
from megatron.config.run import CheckpointConfig
from megatron.data.hub import is_local, unpinned
from megatron.pretrained.hf.source import HuggingFaceModel

_MODEL_FLAGS = "pretrained_checkpoint", "reward_checkpoint"


def pinned_models(given: Mapping[str, Any]) -> dict[str, str]:
    """The given flags that name a model on the Hub, each with its commit."""
    names = {f: given[f] for f in _MODEL_FLAGS if not is_local((given.get(f) or "").strip())}
    earlier = _models_of_run(given) if names else {}
    for flag, name in names.items():
        before = earlier.get(flag, "")
        is_same = ":" not in name and unpinned(before) == unpinned(name)
        names[flag] = HuggingFaceModel(before if is_same else name).name
    return names


def _models_of_run(given: Mapping[str, Any]) -> dict[str, str]:
    """The models of the run that the command will go on with, by their flags."""
    for folder in filter(None, (given.get("save"), given.get("load"))):
        with contextlib.suppress(UserError):  # What is wrong with it is said under its flag.
            found = choose_checkpoint(CheckpointConfig(load=folder, save=folder)).checkpoint
            if found and (identity := found.manifest.run.get("identity")):
                return {flag: model["name"] for flag, model in identity["models"].items()}
    return {}
