"""Padding moves no score and no probability."""

import itertools

import torch

from megatron.posttrain import heads
from megatron.posttrain.rows import coded, micro_batch
from tests.harness import assert_same_tensors, layout, record_trainer
from tests.hf.models import random_model
from tests.posttrain.rig import EOD, classifier, on_ranks, reward_model

#: Prompts and answers. Both of the pads' ids are among their tokens.
TALKS = [([5], [EOD]), ([0, EOD, 7], [0, 9, EOD]), ([3, 4], [8, 0, 0, 1, 2, 6, 7, EOD])]


def batch_of(talks, side, pad_id):
    rows = [coded(p + a, [range(len(p), len(p + a))]).tolist() for p, a in talks]
    pad, width = coded([pad_id], []).item(), max(map(len, rows))
    pads = [[pad] * (width - len(row)) for row in rows]
    rows = [a + b if side == "right" else b + a for a, b in zip(rows, pads, strict=True)]
    return micro_batch(torch.tensor(rows), 0, torch.device("cpu"), is_packed=side == "left")


def judged_every_way(trainer):
    ppo, found = trainer.algorithm, []
    ways = [[batch_of(TALKS, *way)] for way in itertools.product(["left", "right"], [0, EOD])]
    for batches in [[batch_of([talk], "right", 0) for talk in TALKS], *ways]:
        found.append([torch.cat(ppo.scorer.outputs(batches, heads.scores)).tolist()])
        for model in ppo.actor, ppo.reference:
            each = zip(model.outputs(batches, heads.log_probabilities), batches, strict=True)
            found[-1].append(torch.cat([x[b.loss_mask.bool()] for x, b in each]).tolist())
    return found, record_trainer(trainer).iterations[0].metrics


def test_alone_or_padded_on_either_side_gives_transformers_scores_and_probabilities():
    actor, scorer = random_model("gpt2"), classifier(reward_model())
    assert actor.config.resid_pdrop and actor.config.attn_pdrop
    scores, probabilities = [], []
    for prompt, answer in TALKS:
        ids = torch.tensor([prompt + answer])
        scores.append(scorer(ids).logits.item())
        logits = actor(ids).logits[0, len(prompt) - 1 : -1]
        probabilities += logits.log_softmax(-1)[range(len(answer)), answer].tolist()
    found, first = on_ranks(judged_every_way, "ppo", layout(tp=2), "--train-iters 1")[0]
    assert_same_tensors(found, [[scores, probabilities, probabilities]] * 5, rtol=0, atol=1e-5)
    assert (first["ratio"], first["kl"]) == (1, 0)
