"""Flags that give the rig the options of an open model, for the tests on a GPU and its stand-in."""

from tests.harness import LATENT, LLAMA, NO_DROPOUT

_WINDOWED = f"{NO_DROPOUT} --window-size 7,0 --window-attn-skip-freq 2"
_GEMMA = f"""
    {_WINDOWED} --normalization RMSNorm --apply-layernorm-1p --norm-position sandwich
    --glu-activation geglu_tanh --ffn-hidden-size 48 --disable-bias-linear --scale-embeddings
    --group-query-attention --num-query-groups 2 --position-embedding-type rope --softmax-scale 0.3
"""
OPEN_MODELS = {
    "gemma 2": f"{_GEMMA} --attention-soft-cap 0.5 --logit-soft-cap 2",
    "gemma 3": f"""
        {_GEMMA} --qk-layernorm --rotary-seq-len-interpolation-factor 8 --window-rotary-base 100
    """,
    "olmo 3": f"""
        {LLAMA} {_WINDOWED} --norm-position reordered --wide-qk-layernorm --window-rotary-base 1e4
        --position-embedding-type yarn --rotary-scaling-factor 2
        --yarn-original-max-position-embeddings 8
    """,
    "latent": f"{NO_DROPOUT} {LATENT} --qk-head-dim 16 --qk-pos-emb-head-dim 8 --v-head-dim 16",
    "opt-350m": "--norm-position post --embedding-size 48 --activation relu --position-offset 2",
}
