"""What a model's generation_config.json says of sampling, under the flags that were typed."""

import dataclasses
from collections.abc import Mapping

from megatron.config.errors import UserError
from megatron.config.inference import GenerateConfig, SamplingConfig
from megatron.data.files import JSON

#: transformers draws among so many tokens where the file asks for sampling and names no number.
_THEIR_TOP_K = 50
_SHAPING = "temperature", "top_k", "top_p"
#: The settings of transformers that change a text and that we lack, with the value that is off.
_LACKING = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "penalty_alpha"), 0),
    **dict.fromkeys(("min_p", "top_h", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens"), ()),
    **dict.fromkeys(("sequence_bias", "stop_strings", "exponential_decay_length_penalty"), ()),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "watermarking_config"), None),
}


def sampling_defaults(typed: SamplingConfig, stored: Mapping[str, JSON]) -> SamplingConfig:
    """A typed --temperature, --top-k or --top-p asks for sampling, whatever the file says."""
    values = {"top_k": _THEIR_TOP_K} if stored.get("do_sample") else {}
    values |= {key: stored[key] for key in (*_SHAPING, "repetition_penalty") if key in stored}
    values["greedy"] = stored.get("do_sample") is False and not typed.set_flags(*_SHAPING)
    values |= {name: value for name, value in typed.flags() if typed.is_set(name)}
    try:
        return SamplingConfig(**values)  # type: ignore[arg-type]
    except (UserError, TypeError) as error:
        raise UserError(f"the model's generation_config.json is faulty: {error}") from None


def generate_defaults(typed: GenerateConfig, stored: Mapping[str, JSON]) -> GenerateConfig:
    config = dataclasses.replace(typed, sampling=sampling_defaults(typed.sampling, stored))
    most = stored.get("max_new_tokens")
    if typed.set_flags("max_new_tokens", "out_seq_length") or not isinstance(most, int):
        return config
    return dataclasses.replace(config, max_new_tokens=most)


def lacking(settings: Mapping[str, JSON]) -> list[str]:
    """The settings that would change a text in transformers, and do not here."""
    return [key for key, off in _LACKING.items() if settings.get(key) not in (None, off, [])]
