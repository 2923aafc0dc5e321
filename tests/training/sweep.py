"""Random settings that must all be one run. `python -m tests.training.sweep` is the long form."""

import itertools
import os
import random
import sys
import tempfile

from tests.harness import LATENT, LLAMA, assert_same_run, layout, perturbed, train, train_once

GEMMA = """
    --normalization RMSNorm --apply-layernorm-1p --norm-position sandwich --scale-embeddings
    --glu-activation geglu_tanh --ffn-hidden-size 48 --disable-bias-linear --kv-channels 8
    --group-query-attention --num-query-groups 2 --qk-layernorm --softmax-scale 0.3
    --attention-soft-cap 2 --logit-soft-cap 3 --window-size 4,0 --window-attn-skip-freq 2
    --position-embedding-type rope --rotary-seq-len-interpolation-factor 2 --window-rotary-base 30
"""
OLMO = """
    --norm-position reordered --wide-qk-layernorm --position-embedding-type yarn --no-rope-freq 3
    --rotary-scaling-factor 2 --yarn-original-max-position-embeddings 8
"""
OPT_350M = "--norm-position post --embedding-size 24 --activation relu --position-offset 2"
ARCHITECTURES = {
    "gpt": "",
    "llama": f"{LLAMA} --num-attention-heads 8 --num-query-groups 4 --kv-channels 8",
    "qk-norm": "--qk-layernorm --position-embedding-type rope --normalization RMSNorm",
    "nemotron": "--apply-layernorm-1p --squared-relu --position-embedding-type rope "
    "--rotary-percent 0.5 --rotary-interleaved --z-loss-strength 0.01",
    "windows": "--window-size 4,0 --window-attn-skip-freq 3",
    "bloom": "--position-embedding-type alibi --embed-layernorm",
    "gemma": f"{GEMMA} --num-attention-heads 8 --num-query-groups 4",
    "olmo": OLMO,
    "opt-350m": OPT_350M,
    "latent": f"{LATENT} --rotary-scaling-factor 4 --mscale-all-dim 1",
    "documents": "--eod-mask-loss --reset-position-ids --reset-attention-mask",
}
RECOMPUTATIONS = {
    "none": "",
    "full": "--checkpoint-activations",
    "pairs": "--checkpoint-activations --checkpoint-num-layers 2",
    "block": "--recompute-granularity full --recompute-method block",
    "selective": "--recompute-activations",
}
OPTIONS = {
    "tp": (1, 2, 4),
    "pp": (1, 2, 3, 4),
    "dp": (1, 2, 3),
    "schedule": ("gpipe", "1f1b", "interleaved", "zb-h1", "zb-v"),
    "zero": (0, 1, 2, 3),
    "sequence_parallel": (False, True),
    "recompute": tuple(RECOMPUTATIONS),
    "architecture": tuple(ARCHITECTURES),
    "micro_batch": (2, 4),
    "scheduled": (False, True),
    "backend": ("nccl", "gloo"),
    "partition": ("type:transformer", "uniform", "flops", "uneven"),
}
RUN = "--num-layers 8 --global-batch-size 24 --train-iters 2 --eval-iters 1 --split 95,5,0"
SCHEDULED = "--global-batch-size 48 --step-batch-size-schedule 0:24 384:48 --decoupled-lr 3e-3"


def draw(count, most_ranks, seed=0):
    """Each is the best of several tries at pairs of values that have not yet met."""
    generator, seen, settings = random.Random(seed), set(), []
    while len(settings) < count:
        tries = [{k: generator.choice(v) for k, v in OPTIONS.items()} for _ in range(100)]
        fitting = [s for s in tries if ranks(s) <= most_ranks and s not in settings]
        settings.append(max(fitting, key=lambda s: (len(pairs(s) - seen), 1 < ranks(s) <= 8)))
        seen |= pairs(settings[-1])
    return settings


def ranks(setting):
    return setting["tp"] * setting["pp"] * setting["dp"]


def pairs(setting):
    """Those that act: a schedule means nothing on one stage, nor ZeRO on one replica."""
    needs = {"schedule": "pp", "partition": "pp", "zero": "dp", "sequence_parallel": "tp"}
    return {
        pair
        for pair in itertools.combinations(setting.items(), 2)
        if all(
            name not in needs or setting[needs[name]] > 1 or needs[name] in dict(pair)
            for name, _ in pair
        )
    }


def name_of(setting):
    return "-".join(f"{k}{v}" if isinstance(v, int) else v for k, v in setting.items())


def flags_of(setting):
    return f"""
        {layout(setting["tp"], setting["pp"], setting["dp"])}
        --pipeline-schedule {setting["schedule"]} {_partition(setting)}
        --zero-stage {setting["zero"]} {"--sequence-parallel" * setting["sequence_parallel"]}
        --micro-batch-size {setting["micro_batch"]} --distributed-backend {setting["backend"]}
        {RECOMPUTATIONS[setting["recompute"]]}
    """


def _partition(setting):
    """Eight blocks on zb-v's stages leave no uneven split."""
    if setting["partition"] != "uneven":
        return f"--pp-partition-method {setting['partition']}"
    if setting["pp"] == 3 and setting["schedule"] not in ("interleaved", "zb-v"):
        return "--account-for-loss-in-pipeline-split"
    last = "--decoder-last-pipeline-num-layers 2" * (setting["pp"] > 2)
    return f"--decoder-first-pipeline-num-layers 2 {last}" * (setting["schedule"] != "zb-v")


def check(setting):
    run = f"{RUN} {ARCHITECTURES[setting['architecture']]} {SCHEDULED * setting['scheduled']}"
    expected = train_once(run, customize=perturbed)
    assert_same_run(train(run, flags_of(setting), customize=perturbed), expected)


def main(count=200):
    settings = draw(count, most_ranks=16)
    every_pair = {
        pair
        for a, b in itertools.combinations(OPTIONS, 2)
        for pair in itertools.product([(a, v) for v in OPTIONS[a]], [(b, v) for v in OPTIONS[b]])
    }
    missing = every_pair.difference(*map(pairs, settings))
    for number, setting in enumerate(settings, 1):
        print(number, name_of(setting), flush=True)
        check(setting)
    assert not missing, missing
    print(f"{count} settings match one process. They cover all {len(every_pair)} pairs of values.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
        main(*map(int, sys.argv[1:]))
