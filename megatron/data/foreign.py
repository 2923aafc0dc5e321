"""Which sample order another Megatron's run had, from the `args` in its checkpoint.

No checkpoint names its code's version, but each branch and release has flags of its own.
"""

from collections.abc import Iterator, Mapping
from typing import Any, get_args

from megatron.config.blends import Interval, parse_prefixes
from megatron.config.data import SampleOrder
from megatron.config.fields import flag_name
from megatron.data.history import cannot_continue
from megatron.data.ordering import SURPLUS

Args = Mapping[str, Any]

#: Each of these chooses, cuts or rewrites samples in a way that no order here does.
_OTHER_SAMPLES = """
    curriculum_learning curriculum_learning_legacy data_efficiency_curriculum_learning
    train_data_exact_num_epochs train_idx_path train_doc_idx_path train_sample_idx_path
    train_shuffle_idx_path data_file_list phase_transition_iterations renormalize_blend_weights
    fim_data sft
""".split()  # noqa: SIM905


def sample_order_of(args: Args, if_unknown: SampleOrder | None = None) -> SampleOrder:
    """The order of the run with these `args`. The user may name it where they do not tell."""
    order = _order_by_flags(args) or if_unknown
    if order is None:
        raise cannot_continue(
            "the checkpoint's arguments do not show which Megatron's sample order it had",
            f"Name it with --sample-order ({', '.join(get_args(SampleOrder))})",
        )
    if obstacles := list(_obstacles(args, order)):
        raise cannot_continue(
            f"the checkpoint read its data with {' and '.join(obstacles)}, which we cannot follow",
            "Finish the run with the code that started it",
        )
    return order


def _order_by_flags(args: Args) -> SampleOrder | None:
    if "codecarbon_dir" in args:
        # BigScience began with the legacy order, and had its own by the time of the kill switch.
        return "bigscience" if "kill_switch_path" in args else None
    if "mmap_warmup" in args:
        return "legacy"
    if "renormalize_blend_weights" in args:  # 0.9 and 0.10
        return "core-0.10"
    if "rerun_mode" in args or "mid_level_dataset_surplus" in args:
        return "core"
    if "num_dataset_builder_threads" in args:  # 0.7 and 0.8
        return "core-0.10"
    if "mock_data" in args:  # 0.5 and 0.6 still took `--train-data-path 1 PREFIX` for a blend.
        return "legacy" if len(args.get("train_data_path") or ()) == 2 else "core-0.10"
    return None


def _obstacles(args: Args, order: SampleOrder) -> Iterator[str]:
    """The settings under which the run read other samples than that order gives."""
    yield from (flag_name(name) for name in _OTHER_SAMPLES if args.get(name))
    # BigCode's fork has the rate alone, and NVIDIA's has one even without --fim-data.
    if args.get("fim_rate") and "fim_data" not in args:
        yield "--fim-rate"
    weights = _weights(args)
    if 0 in weights:
        yield "a weight of 0, which Megatron still draws from"
    surplus = args.get("mid_level_dataset_surplus", SURPLUS)
    is_in_file = args.get("data_args_path") or args.get("per_split_data_args_path")
    if surplus != SURPLUS and (weights or is_in_file):
        yield f"--mid-level-dataset-surplus {surplus}"

    loader = args.get("dataloader_type") or "single"
    if loader not in ("single", "cyclic"):
        yield f"--dataloader-type {loader}"
    if loader == "cyclic" and not args.get("data_sharding", True):
        yield "--no-data-sharding"
    # An old blend claimed all its sources' samples, and a cyclic order drew past their ends.
    is_old = order == "legacy" and "data_cache_path" not in args
    if loader == "cyclic" and ((is_old and weights) or (order == "bigscience" and weights[1:])):
        yield "--dataloader-type cyclic over a blend"


def _weights(args: Args) -> list[float]:
    """The weights of the training blend, if it has any."""
    if groups := args.get("train_weighted_split_weights"):
        return [float(weight) for weight in groups[0]]
    words = [*map(str, args.get("data_path") or args.get("train_data_path") or ())]
    blend = parse_prefixes("the checkpoint's --data-path", words, Interval())
    return [each.weight for each in blend if each.weight is not None]
