"""The ranks' check, before the first step, that all of them are about to make the same run."""

from collections import Counter
from dataclasses import asdict
from typing import NamedTuple

from megatron.config.errors import UserError
from megatron.config.fields import flag_name
from megatron.config.plural import name_ranks
from megatron.data.files import JSON, digest
from megatron.data.stream import BlendedStream
from megatron.parallel.group import Group
from megatron.training.identity import as_json, input_label
from megatron.training.job import Job

#: Beside the layout, these decide which messages the ranks send, and when.
_IN_STEP = """
    micro_batch_size make_vocab_size_divisible_by pad_vocab_size_to eval_only eval_interval
    eval_iters exit_interval check_replicas_interval save_interval keep_every no_save_optim
    log_params_norm log_num_zeros_in_grad
""".split()  # noqa: SIM905
#: The keys under which a data history says where files lie. Nodes may differ in that.
_PLACES = "prefix", "path", "name"
_MOST_NAMED = 3


class _Fact(NamedTuple):
    compared: JSON
    shown: str


def require_one_run(job: Job, ranks: Group) -> None:
    """Each rank sends one digest. Only if those differ do two ranks send their facts."""
    if ranks.size == 1:
        return
    facts = _facts(job)
    digests = ranks.exchange(digest({label: each.compared for label, each in facts.items()}))
    kinds = [kind for kind, _ in Counter(digests).most_common(2)]
    if len(kinds) == 1:
        return
    camps = [[rank for rank, each in enumerate(digests) if each == kind] for kind in kinds]
    told = ranks.exchange(facts if ranks.rank in (camps[0][0], camps[1][0]) else {})
    one, other, absent = told[camps[0][0]], told[camps[1][0]], _Fact(None, "none")
    pairs = {label: (one.get(label, absent), other.get(label, absent)) for label in one | other}
    differences = [
        f"{label} is {a.shown} on {name_ranks(camps[0])}, but {b.shown} on {name_ranks(camps[1])}"
        for label, (a, b) in pairs.items()
        if a.compared != b.compared
    ]
    raise UserError(
        f"the ranks would not make the same run: {'; '.join(differences[:_MOST_NAMED])}. Give "
        "every node the same flags and files, with --load on a file system that all share. If "
        "another job was saving there, start again."
    )


def _facts(job: Job) -> dict[str, _Fact]:
    """Causes come before what follows from them."""
    config, identity, resume = job.config, job.identity, job.resume
    every = dict(config.flags())
    flags = identity.settings | as_json(
        dict(config.parallel.flags()) | {name: every[name] for name in _IN_STEP}
    )
    plain = {"the command": identity.command} | {flag_name(k): v for k, v in flags.items()}
    facts = {label: _Fact(value, str(value)) for label, value in plain.items()}
    named = {input_label(key): each for key, each in identity.inputs.items()}
    named |= {flag_name(flag): each for flag, each in identity.models.items()}
    for label, each in named.items():
        facts[label] = _fingerprinted(each.name, each.fingerprint)
    if checkpoint := resume.checkpoint:
        facts["the checkpoint"] = _fingerprinted(str(checkpoint.path), checkpoint.fingerprint)
    state = {
        "the state at the start": asdict(resume.counters),
        "the learning rate": asdict(job.learning_rate),
        "the list of own layers": job.own_layers,
        "saving": config.saves,
    }
    facts |= {label: _Fact(value, str(value)) for label, value in state.items()}
    corpus = job.corpus
    histories = {"training": corpus.history(job.batch_schedule.consumed(resume.counters.iteration))}
    for split, groups in ("validation", corpus.valid), ("test", corpus.test):
        blends = (each for each in groups.values() if isinstance(each, BlendedStream))
        histories[split] = [len(groups), *(each.history(0).to_json() for each in blends)]
    for split, history in histories.items():
        facts[f"the {split} stream"] = _fingerprinted("one", digest(_without_places(history)))
    return facts


def _fingerprinted(name: str, fingerprint: str | None) -> _Fact:
    shown = name if len(name) < 200 else f"{name[:200]}..."
    return _Fact(fingerprint, f"{shown} with the fingerprint {fingerprint!s:.8}")


def _without_places(history: JSON) -> JSON:
    if isinstance(history, dict):
        return {k: _without_places(v) for k, v in history.items() if k not in _PLACES}
    return [*map(_without_places, history)] if isinstance(history, list) else history
