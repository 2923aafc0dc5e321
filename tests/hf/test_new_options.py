"""The options of the newer families, in post-training, evaluation, 16 bits and `verify`."""

import pytest
import torch

from megatron.cli import main
from megatron.config.inference import SamplingConfig
from megatron.engine.engine import Engine
from megatron.inference.generation import Generator, Prompt
from megatron.inference.scoring import Scorer, Span
from megatron.model.batch import MicroBatch
from megatron.posttrain.heads import values
from tests.harness import NO_DROPOUT, assert_same_run, command, layout, on_ranks, train
from tests.hf.models import random_model, saved
from tests.hf.test_families import TOKENS
from tests.posttrain import rig
from tests.training.sweep import GEMMA, OLMO, OPT_350M


@pytest.mark.parametrize(
    ("step", "name"), [("reward", "opt-350m"), ("dpo", "gemma2"), ("sft", "olmo3")]
)
def test_lora_under_tp_with_sequence_parallelism_is_one_process(step, name):
    flags = f"--pretrained-checkpoint {saved(name)} --lora-rank 2 --train-iters 2"
    split = rig.run(step, flags, layout(tp=2), "--sequence-parallel")
    assert_same_run(split, rig.run(step, flags))


def _rewards(trainer):
    positions = torch.arange(16).expand_as(TOKENS)
    batch = MicroBatch(TOKENS, TOKENS, torch.ones(2, 16), positions, None, 0)
    return trainer.engine.outputs([batch], values)[0]


def test_opt_350m_makes_a_reward_model_that_transformers_agrees_with(tmp_path):
    rig.run("reward", f"--pretrained-checkpoint {saved('opt-350m')} --save {tmp_path}")
    model = rig.classifier(tmp_path)
    (ours,) = rig.on_ranks(_rewards, "reward", f"--pretrained-checkpoint {model.name_or_path}")
    theirs = model.score(model.model(TOKENS).last_hidden_state)[..., 0]
    torch.testing.assert_close(ours, theirs.detach(), rtol=1e-5, atol=1e-6)


def on_phi3(work):
    flags = f"--train-iters 1 --pretrained-checkpoint {saved('phi3')}"
    return on_ranks(lambda job, world: work(Engine(job.engines[0], world)), flags)[0]


def test_longrope_scores_a_text_by_its_own_length():
    texts = [TOKENS[0, :length] for length in (9, 10, 4, 16, 12, 3)]
    spans = [Span(text.tolist(), len(text) - 1) for text in texts]
    scores, model = on_phi3(lambda engine: [*Scorer(engine, 4).scores(spans)]), random_model("phi3")
    for text, score in zip(texts, scores, strict=True):
        logits = model(text[None, :-1]).logits[0].detach()
        loss = torch.nn.functional.cross_entropy(logits, text[1:], reduction="sum")
        assert score.log_probability == pytest.approx(-loss.item(), rel=1e-5)


def test_longrope_changes_its_factors_at_the_token_where_transformers_does():
    ids = torch.randint(100, (32, 7), generator=torch.Generator().manual_seed(0))
    prompts, model = [Prompt(row, 0, 3) for row in ids.tolist()], random_model("phi3")
    greedy = SamplingConfig(greedy=True)
    texts = on_phi3(lambda engine: Generator(engine, greedy, 1, ()).complete(prompts))
    for _ in range(3):
        ids = torch.cat([ids, model(ids, use_cache=False).logits[:, -1:].argmax(-1)], 1)
    assert [each.ids for each in texts] == ids[:, 7:].tolist()


def test_a_text_that_outgrows_longropes_short_factors_keeps_its_draws():
    """At this temperature the logits do not matter, so only the draws decide."""
    prompts = [Prompt([1, 2, 3], 0, 12), Prompt([4] * 7, 1, 9), Prompt([5] * 10, 2, 4)]

    def both(engine):
        sampling = SamplingConfig(temperature=1e6)
        return [
            Generator(engine, sampling, 1, (), each).complete(prompts) for each in (False, True)
        ]

    switching, steady = on_phi3(both)
    assert switching == steady and [len(each.ids) for each in steady] == [12, 9, 4]


@pytest.mark.parametrize("flags", [GEMMA, OLMO, OPT_350M], ids=["sandwich", "reordered", "post"])
def test_bf16_with_a_wide_residual_stream_follows_fp32(flags):
    run = f"--train-iters 2 {flags} {NO_DROPOUT}"
    narrow, wide = train(run, "--bf16 --fp32-residual-connection"), train(run)
    assert narrow.losses == pytest.approx(wide.losses, rel=2e-3)
    assert narrow.norms == pytest.approx(wide.norms, rel=3e-2)


def test_verify_shrinks_a_model_whose_layers_are_listed(capsys):
    flags = f"--pretrained-checkpoint {saved('phi3')} --window-attn-skip-freq [1,1,1,0]"
    main(["verify", *command(flags, "--checkpoint-activations --train-iters 1 --steps 1")])
    assert "matches one process" in capsys.readouterr().out
