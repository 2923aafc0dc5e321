"""Reads ds_config.json, and lays it over the flags by Megatron-DeepSpeed's rules."""

import fnmatch
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from megatron.config.errors import MOST_PROBLEMS, Problems, UserError, collecting
from megatron.config.fields import flag_name
from megatron.config.flags.spelling import intended

_LARGEST_FILE = 1 << 20
_DEEPEST_KEY = 16

_OFFLOAD = "zero_optimization.offload_optimizer.device"
#: The keys that act, and their types.
_KEYS: dict[str, type] = {
    "train_batch_size": int,
    "train_micro_batch_size_per_gpu": int,
    "gradient_accumulation_steps": int,
    "gradient_clipping": float,
    "zero_optimization.stage": int,
    _OFFLOAD: str,
    "bf16.enabled": bool,
    "fp16.enabled": bool,
    "fp16.loss_scale": float,
    "fp16.initial_scale_power": int,
    "fp16.loss_scale_window": int,
    "fp16.hysteresis": int,
    "fp16.min_loss_scale": float,
}
#: Keys that change only printing, timing, buffers or rounding.
_HARMLESS = """
    steps_per_print wall_clock_breakdown memory_breakdown dump_state zero_allow_untested_optimizer
    zero_force_ds_cpu_optimizer prescale_gradients gradient_predivide_factor sparse_gradients
    communication_data_type disable_allgather fp32_allreduce fp16.auto_cast zero_optimization.*
    activation_checkpointing.* flops_profiler.* tensorboard.* wandb.* csv_monitor.* comms_logger.*
    checkpoint.* aio.* pipeline.* data_types.* timers.* bf16.immediate_grad_update
"""
#: Keys that change results unless they have this value, which is DeepSpeed's default.
_ONLY_DEFAULT = {
    "fp16.consecutive_hysteresis": False,
    "fp16.fp16_master_weights_and_grads": False,
    "bf16.bf16_master_weights_and_grads": False,
    "bf16.bf16_optimizer_states": False,
    "bf16.check_grad_overflow": True,
    "zero_optimization.compute_grad_norm": True,
}
_KIND_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "cpu or none"}


def _is_harmless(key: str, value: Any) -> bool:
    if key in _ONLY_DEFAULT:
        return value is _ONLY_DEFAULT[key]
    if ("quantized" in key and value) or ".zenflow." in key:
        return False
    return any(fnmatch.fnmatchcase(key, pattern) for pattern in _HARMLESS.split())


class DeepSpeedFile:
    """The settings of one file, by dotted key. A value of "auto" leaves the choice to the flags."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.notices: list[str] = []
        self.unused: list[str] = []
        self._values: dict[str, Any] = {}
        problems: list[str] = []
        for key, value in self._leaves(self._read()):
            with collecting(problems):
                self._take(key, value)
            if len(problems) > MOST_PROBLEMS:
                break
        if problems:
            raise Problems(*problems)

    def overrule(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The typed flags, with those that the file decides replaced."""
        merged = dict(given)
        for precision in "fp16", "bf16":
            is_on = given.get(precision, False)
            said = f"{flag_name(precision)} is {'given' if is_on else 'not given'}"
            self._require(f"{precision}.enabled", is_on, said)
        for name, key, value in self._decisions(given):
            if value == "auto":
                continue
            merged[name] = value
            said = f"sets {key} to {self._values[key]}" if key in self._values else f"has no {key}"
            if name == "clip_grad" and value == 0 and given.get(name) != 0:
                self.notices.append(f"{self.path} {said}, which turns --clip-grad off.")
            elif given.get(name, value) != value:
                now = "dynamic" if value is None else value
                self.notices.append(
                    f"{self.path} {said} and wins: {flag_name(name)} is {now}, not {given[name]}."
                )
        if merged.get("zero_stage") == 0 and merged.pop("use_distributed_optimizer", False):
            self.notices.append(
                f"{self.path} has ZeRO off, and wins over --use-distributed-optimizer."
            )
        if merged.get("bf16") and merged.get("zero_stage") == 0:
            merged["zero_stage"] = 1
            self.notices.append("ZeRO stage 0 runs as 1, since DeepSpeed shards bf16 state anyway.")
        return merged

    def check_batch(self, micro_batch: int, global_batch: int, data_size: int | None) -> None:
        self._require(
            "train_micro_batch_size_per_gpu", micro_batch, f"--micro-batch-size is {micro_batch}"
        )
        self._require("train_batch_size", global_batch, f"--global-batch-size is {global_batch}")
        if data_size:
            steps = global_batch // (micro_batch * data_size)
            self._require(
                "gradient_accumulation_steps", steps, f"the batches at DP {data_size} need {steps}"
            )

    def check_leaves_layout(self, given: Mapping[str, Any]) -> None:
        """Refuses the keys that would contradict what --layout auto chooses."""
        keys = ["gradient_accumulation_steps"]
        keys += ["train_micro_batch_size_per_gpu"] * ("micro_batch_size" not in given)
        if stated := [key for key in keys if self._values.get(key, "auto") != "auto"]:
            raise UserError(
                f"{self.path} sets {' and '.join(stated)}, which --layout auto chooses. Write "
                '"auto" there.'
            )

    def _decisions(self, given: Mapping[str, Any]) -> Iterator[tuple[str, str, Any]]:
        """(field, key, value), with DeepSpeed's default where the key is absent."""

        def decide(name: str, key: str, default: Any) -> tuple[str, str, Any]:
            return name, key, self._values.get(key, default)

        yield decide("clip_grad", "gradient_clipping", 1.0)
        yield decide("zero_stage", "zero_optimization.stage", 0)
        name, key, device = decide("optimizer_cpu_offload", _OFFLOAD, "auto")
        yield name, key, device if device == "auto" else device == "cpu"
        if given.get("fp16") and "fp16.enabled" in self._values:
            name, key, scale = decide("loss_scale", "fp16.loss_scale", 0)
            yield name, key, scale or None
            name, key, power = decide("initial_loss_scale", "fp16.initial_scale_power", 16)
            yield name, key, power if power == "auto" else 2.0 ** min(power, 127)
            yield decide("loss_scale_window", "fp16.loss_scale_window", 1000)
            yield decide("hysteresis", "fp16.hysteresis", 2)
            yield decide("min_loss_scale", "fp16.min_loss_scale", 1.0)
        else:
            self.unused += [
                key for key in self._values if key.startswith("fp16.") and key != "fp16.enabled"
            ]

    def _require(self, key: str, expected: Any, conflict: str) -> None:
        if self._values.get(key, "auto") not in ("auto", expected):
            raise UserError(
                f"{self.path} sets {key} to {json.dumps(self._values[key])}, but {conflict}. "
                'Make them agree, or write "auto" in the file.'
            )

    def _take(self, key: str, value: Any) -> None:
        key = key.replace("bfloat16.", "bf16.")
        if key in _KEYS:
            self._values[key] = self._typed(key, value)
        elif key.startswith("optimizer."):
            notice = f"{self.path} describes an optimizer, but the flags win."
            self.notices += [notice] if notice not in self.notices else []
        elif _is_harmless(key, value):
            self.unused.append(key)
        elif key in _ONLY_DEFAULT:
            raise UserError(
                f"{self.path} sets {key} to {json.dumps(value)}, which is not supported. "
                f"Write {json.dumps(_ONLY_DEFAULT[key])}, or remove it."
            )
        elif nearest := intended(key, _KEYS):
            raise UserError(f"{self.path} has the unknown key {key}. Did you mean {nearest}?")
        else:
            section = key.partition(".")[0]
            fix = "Use the --lr flags instead." if section == "scheduler" else "Remove it."
            raise UserError(
                f"{self.path} sets {key}, which could change results and is not supported. {fix}"
            )

    def _typed(self, key: str, value: Any) -> Any:
        kind = _KEYS[key]
        if isinstance(value, str) and value.lower() == "auto":
            return "auto"
        if kind is str and str(value).lower() in ("cpu", "none"):
            return value.lower()
        if kind is bool and isinstance(value, bool):
            return value
        is_number = type(value) is float and math.isfinite(value) and value >= 0
        if is_number and (kind is float or (kind is int and value.is_integer())):
            return kind(value)
        raise UserError(
            f'{self.path} sets {key} to {json.dumps(value)}. Write {_KIND_NAMES[kind]}, or "auto".'
        )

    def _leaves(self, section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
        if prefix.count(".") > _DEEPEST_KEY:
            raise UserError(f"{self.path} nests deeper than {_DEEPEST_KEY} levels. Check the file.")
        if section.get("enabled") is False:
            if prefix in ("fp16.", "bf16.", "bfloat16."):
                yield prefix + "enabled", False
            return
        for key, value in section.items():
            if isinstance(value, dict):
                yield from self._leaves(value, f"{prefix}{key}.")
            elif value is not None:
                yield prefix + key, value

    def _read(self) -> dict[str, Any]:
        with self.path.open("rb") as file:
            content = file.read(_LARGEST_FILE + 1)
        if len(content) > _LARGEST_FILE:
            raise UserError(
                f"{self.path} is over 1 MiB, so it is no ds_config.json. Check the path."
            )
        try:
            # Every number is read as a float, so that 2.048e3 and 2048 are one value.
            root = json.loads(content, parse_int=float, object_pairs_hook=self._section)
        except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
            raise UserError(
                f"{self.path} is not valid JSON: {error}. Look for comments and stray commas."
            ) from None
        if not isinstance(root, dict):
            raise UserError(f"{self.path} must hold one JSON object, in braces.")
        return root

    def _section(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        section: dict[str, Any] = {}
        for key, value in pairs:
            earlier = section.setdefault(key.strip().lower(), value)
            if earlier is not value and earlier != value:
                raise UserError(f"{self.path} gives {key} two different values. Keep one.")
        return section
