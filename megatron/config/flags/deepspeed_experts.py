"""The mixture of experts of deepspeedai's Megatron-DeepSpeed, in our flags.

Both it and Megatron-LM have --num-experts, and each reads it with other defaults. A command is
deepspeedai's if it has a flag for experts that only that fork has, or else if it has --deepspeed
and none that only Megatron-LM has. A notice then lists the flags that this adds.
"""

from dataclasses import dataclass
from typing import Any

from megatron.config.errors import Problems, UserError
from megatron.config.experts import EXPERT_FLAGS
from megatron.config.fields import Config, flag, flag_name
from megatron.config.patterns import MOST_LAYERS

Given = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class DeepSpeedExperts(Config):
    """deepspeedai's flags for experts. Each one's help says what it stands for."""

    topk: int = flag("--moe-router-topk, at 1 with --moe-router-pre-softmax.", 1, at_least=1)
    expert_interval: int = flag("Experts in the Nth block, the 2Nth and so on.", 2, at_least=1)
    moe_loss_coeff: float = flag("--moe-aux-loss-coeff.", 0.1, at_least=0)
    moe_expert_parallel_size: int = flag("--expert-model-parallel-size.", 1, at_least=1)
    enable_expert_tensor_parallelism: bool = flag(
        "Without it, --expert-tensor-parallel-size is 1.", False
    )
    disable_moe_token_dropping: bool = flag("Required, since no token is dropped here.", False)
    disable_moe_top2_2nd_expert_sampling: bool = flag(
        "Required at --topk 2, since the second expert is never drawn at random here.", False
    )


#: Its flags in foreign.toml.
_ITS_OTHERS = """
    --create-moe-param-group --mlp-type --moe-eval-capacity-factor --moe-min-capacity
    --moe-train-capacity-factor --use-tutel
"""
_MEGATRON_LMS = {*EXPERT_FLAGS, "expert_model_parallel_size"} - {"num_experts"}
#: The flag of theirs that says each of ours.
_SOURCES = {
    "moe_router_topk": "topk",
    "moe_layer_freq": "expert_interval",
    "moe_aux_loss_coeff": "moe_loss_coeff",
    "expert_model_parallel_size": "moe_expert_parallel_size",
}


def translate_experts(given: Given, is_trained: bool) -> None:
    """Takes their flags out of the whole command, and adds what they mean and imply."""
    typed = {k: given.pop(k) for k in DeepSpeedExperts.__dataclass_fields__ if k in given}
    if counts := given.pop("num_experts", ()):
        given["num_experts"] = min(counts) if min(counts) < 0 else max(counts)
    signs = [*map(flag_name, typed)]
    signs += [name for name in given.get("without_effect", ()) if name in _ITS_OTHERS.split()]
    signs += ["its list"] * (len(counts) > 1)
    signs += ["--deepspeed"] * ("deepspeed" in given and not given.keys() & _MEGATRON_LMS)
    theirs, idle = DeepSpeedExperts(**typed), list(typed)
    if is_trained:  # A trained model says what it is, so no default applies.
        meant = _meaning(theirs, (), given) if typed else {}
        meant = {k: v for k, v in meant.items() if _SOURCES.get(k) in typed}
        _add(meant, typed, given)
        idle = [name for name in typed if name not in map(_SOURCES.get, meant)]
    elif signs and given.get("num_experts", 0) > 1:
        added, idle = _add(_meaning(theirs, counts, given), typed, given), []
        reading = f"--num-experts is read as in deepspeedai's fork, because of {signs[0]}"
        _check(theirs, given, reading, is_certain=signs != ["--deepspeed"])
        given["notices"] = f"{reading}. That adds: {added or 'nothing'}", *_differences(given)
    if idle:
        given["without_effect"] = *given.get("without_effect", ()), *map(flag_name, idle)


def _meaning(theirs: DeepSpeedExperts, counts: tuple[int, ...], given: Given) -> Given:
    meant: Given = {"moe_router_topk": theirs.topk}
    if given.get("moe_router_topk", theirs.topk) == 1:
        meant["moe_router_pre_softmax"] = True
    if 0 < (layers := given.get("num_layers", 0)) <= MOST_LAYERS:
        meant["moe_layer_freq"] = _pattern(counts, layers, theirs.expert_interval)
    meant["moe_aux_loss_coeff"] = (theirs.moe_loss_coeff,)
    meant["expert_model_parallel_size"] = theirs.moe_expert_parallel_size
    has_tp = given.get("tensor_model_parallel_size", 1) > 1
    if has_tp and not theirs.enable_expert_tensor_parallelism:
        meant["expert_tensor_parallel_size"] = 1
    return meant


def _pattern(counts: tuple[int, ...], layers: int, interval: int) -> str:
    """The --moe-layer-freq in which every `interval`th block has the next of `counts`."""
    places, rest = divmod(layers, interval)
    if not places:
        raise UserError(f"--expert-interval {interval} leaves no block with experts. Lower it.")
    if len(counts) > 1 and len(counts) != places:
        raise UserError(
            f"--num-experts has {len(counts)} values, but --expert-interval {interval} gives "
            f"experts to {places} blocks. Write one value, or one for each."
        )
    if len({count for count in counts if count > 1}) > 1:
        raise UserError(
            "--num-experts differs between blocks, which is not supported. Give each the same "
            "number, or 1 for a dense block."
        )
    dense = [0] * (interval - 1)
    if min(counts, default=2) > 1:
        return f"{[*dense, 1]}*{places}{f'+[0]*{rest}' * bool(rest)}".replace(" ", "")
    marks = [mark for count in counts for mark in (*dense, int(count > 1))]
    return str(marks + [0] * rest).replace(" ", "")


def _add(meant: Given, typed: Given, given: Given) -> str:
    """Adds the flags that the command lacks, and spells them. Ours win over their defaults."""
    words = []
    for name, value in meant.items():
        if _SOURCES.get(name) in typed and given.get(name, value) != value:
            raise UserError(
                f"{flag_name(_SOURCES[name])} and {flag_name(name)} set the same thing, and "
                "differ. Keep one."
            )
        is_needless = name == "expert_model_parallel_size" and _SOURCES[name] not in typed
        if name not in given and not is_needless:
            given[name] = value
            word = value[0] if isinstance(value, tuple) else value
            words += [flag_name(name), str(word)][: 1 if value is True else 2]
    return " ".join(words)


def _check(theirs: DeepSpeedExperts, given: Given, reading: str, is_certain: bool) -> None:
    problems = []
    if not theirs.disable_moe_token_dropping:
        problems.append(
            f"{reading}. There it drops the tokens beyond an expert's capacity, which depends on "
            "the layout. Add --disable-moe-token-dropping"
            + ("." if is_certain else ", or --moe-router-topk 2 for Megatron-LM's reading.")
        )
    if given["moe_router_topk"] == 2 and not theirs.disable_moe_top2_2nd_expert_sampling:
        problems.append(
            "at --topk 2 deepspeedai's fork draws the second expert at random, which is not "
            "supported. Add --disable-moe-top2-2nd-expert-sampling."
        )
    if problems:
        raise Problems(*problems)


def _differences(given: Given) -> list[str]:
    ours = ["each expert starts from weights of its own"]
    ours += ["the router has a bias"] * ("disable_bias_linear" not in given)
    ours += ["the balancing loss counts both choices"] * (given["moe_router_topk"] == 2)
    return [f"Unlike there, {', and '.join(ours)}."]
