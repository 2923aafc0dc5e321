"""config.json means here what it means to transformers, however it is spelt."""

import json
import re
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from megatron import UserError
from megatron.config.changes import changed_flags, changes_to
from megatron.config.flags.parser import parse_flags
from megatron.config.model import ModelConfig
from megatron.pretrained.hf.export import Exported
from megatron.pretrained.hf.families import FAMILIES
from megatron.pretrained.hf.source import HuggingFaceModel
from tests.harness import LLAMA, ROOT, on_ranks, perturbed, train
from tests.hf.models import load, random_model, saved, transformers
from tests.hf.test_families import TOKENS, assert_logits_are, convert, logits

L = "original_max_position_embeddings"
FACTORS = {"short_factor": [1, 1.5, 2, 2], "long_factor": [1, 4, 8, 30]}
SIZES = {"num_hidden_layers": 7, "hidden_size": 256, "num_attention_heads": 32, "vocab_size": 9}
SIZES |= {"intermediate_size": 8, "ffn_dim": 8}
#: As transformers 4 wrote them.
OLDER = [
    ("gpt_neox", {"rotary_pct": 1, "rope_scaling": {"type": "linear", "factor": 3.0}}),
    ("llama", {"rope_theta": 30.0, "rope_scaling": {"type": "yarn", "factor": 4.0}}),
    ("qwen2", {"sliding_window": 3, "use_sliding_window": False, "max_window_layers": 0}),
    ("qwen2", {"sliding_window": 3, "use_sliding_window": True, "max_window_layers": 3}),
    ("gemma2", {"sliding_window": 3, "hidden_act": "gelu"}),
    ("gemma3_text", {"sliding_window_pattern": 3, "rope_theta": 7.0, "rope_local_base_freq": 90}),
    ("olmo3", {"rope_scaling": {"rope_type": "yarn", "factor": 2.0, L: 8, "attention_factor": 2}}),
    ("phi3", {L: 8, "rope_scaling": {"type": "su", **FACTORS}}),
    ("phi3", {L: 16, "max_position_embeddings": 64, "rope_scaling": {"type": "yarn", **FACTORS}}),
]  # fmt: skip


def read(kind, **entries):
    return FAMILIES[kind].read_config(SIZES | entries)


@pytest.mark.parametrize("kind", [kind for kind in FAMILIES if kind not in ("gpt2", "bloom")])
def test_a_missing_key_has_transformers_default(kind):
    sizes = SIZES | {"num_attention_heads": 128} if kind == "deepseek_v3" else SIZES
    whole = transformers.AutoConfig.for_model(kind, **sizes).to_dict()
    assert read(kind, **sizes).canonical() == FAMILIES[kind].read_config(whole).canonical()


@pytest.mark.parametrize(("kind", "entries"), OLDER, ids=[kind for kind, _ in OLDER])
def test_the_older_spellings(kind, entries, tmp_path):
    name = kind.removesuffix("_text")
    folder = shutil.copytree(saved(name), tmp_path / "theirs")
    config = json.loads((folder / "config.json").read_text())
    for newer in "rope_parameters", "layer_types", "_sliding_window_pattern":
        config.pop(newer, None)
    (folder / "config.json").write_text(json.dumps(config | entries))
    ours = logits(folder)
    assert_logits_are(load(folder), ours)
    assert not torch.allclose(ours, random_model(name)(TOKENS).logits, atol=1e-3)


factors = st.lists(st.floats(0.5, 40), min_size=4, max_size=4)
scalings = st.one_of(
    st.fixed_dictionaries({"rope_type": st.just("linear")}),
    st.fixed_dictionaries(
        {
            "rope_type": st.just("llama3"),
            "low_freq_factor": st.floats(0.5, 2),
            "high_freq_factor": st.floats(3, 9),
        }
    ),
    st.fixed_dictionaries(
        {"rope_type": st.just("yarn")},
        optional={
            "beta_fast": st.floats(4, 64),
            "beta_slow": st.floats(0.5, 3),
            "truncate": st.booleans(),
            "mscale": st.floats(0.1, 2),
            "mscale_all_dim": st.floats(0.1, 2),
            "attention_factor": st.floats(0.5, 2),
        },
    ),
    st.fixed_dictionaries(
        {"rope_type": st.just("longrope"), "short_factor": factors, "long_factor": factors},
        optional={"attention_factor": st.floats(0.5, 2)},
    ),
)


@given(scalings, st.floats(1.1, 32), st.integers(8, 9000), st.floats(10, 1e6), st.booleans())
def test_every_scaling_has_transformers_frequencies_there_and_back(
    rope, factor, length, base, long
):
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = rope | {"factor": factor, L: length, "rope_theta": base}
    model = read("llama", rope_parameters=rope)
    plain = base ** -(torch.arange(4, dtype=torch.float64) / 4)
    ours = (plain / torch.tensor(model.rotary_slowdowns(long))).float()
    for entries in {"rope_parameters": rope}, FAMILIES["llama"].write_config(model):
        config = transformers.LlamaConfig(**SIZES | entries)
        theirs, gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, seq_len=length + long)
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=0)
        assert model.rotary_gain == pytest.approx(gain)
    assert FAMILIES["llama"].obstacle(model) is None


@pytest.mark.parametrize(
    ("kind", "entries", "reason"),
    [
        ("llama", {"rope_parameters": {"rope_type": "proportional"}}, "is proportional"),
        ("llama", {"rope_parameters": {"mrope_section": [2, 2]}}, "has mrope_section"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("llama", {"rope_parameters": {"full_attention": {}}}, "by the type of layer"),
        ("llama", {"rope_scaling": "yarn"}, "must be objects"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "lacks factor"),
        ("llama", {"rope_scaling": {"factor": 2}}, "no rope_type"),
        ("mistral", {"sliding_window": 0}, "no number of tokens"),
        ("qwen2", {"layer_types": ["sliding_attention"] * 7}, "sliding_window is off"),
        ("qwen3", {"layer_types": ["linear_attention"] * 7}, "layer_types must be"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
        ("gemma2", {"query_pre_attn_scalar": 0}, "above 0"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        (
            "gemma3_text",
            {"rope_parameters": {"sliding_attention": {"rope_type": "linear", "factor": 2}}},
            "scaling of their own",
        ),
        ("olmo2", {"hidden_size": 256.5}, "--hidden-size is 256.5, of the wrong type"),
        ("olmo2", {"tie_word_embeddings": "false"}, "must be true or false"),
        ("olmo2", {"num_hidden_layers": 10**9}, "at most 10000"),
        ("phi3", {"rope_scaling": {"type": "longrope", **FACTORS, "long_factor": [1]}}, "need 4"),
    ],
)
def test_a_key_that_we_cannot_follow_is_refused_by_name(kind, entries, reason):
    with pytest.raises(UserError, match=reason):
        read(kind, **entries)


def documented_families():
    page = (ROOT / "docs/models.md").read_text()
    llama = re.search(r"`\$LLAMA` stands for `(.*?)`", page)[1]
    rows = re.findall(r"^\| (.+?)(?: \(.*\))? \| `((?:\$LLAMA|--position).*?)` \|.*\|$", page, re.M)
    return [(name, flags.replace("$LLAMA", llama)) for name, flags in rows if name != "YaRN"]


@pytest.mark.parametrize(("name", "flags"), documented_families(), ids=lambda text: text[:8])
def test_the_documented_flags_train_a_model_of_that_family(name, flags, tmp_path):
    flags = re.sub(r"\d+,0", "4,0", flags)
    run = f"--train-iters 1 --init-method-std 0.15 --save {tmp_path}/ours"
    train(run, flags, customize=perturbed)
    convert("--to-hf", tmp_path / "theirs", "--load", tmp_path / "ours")
    theirs = load(tmp_path / "theirs")
    assert FAMILIES[theirs.config.model_type].name == name
    assert_logits_are(theirs, logits(tmp_path / "ours"))


def test_a_model_keeps_its_family_where_an_earlier_one_would_fit_too(tmp_path):
    start = f"--pretrained-checkpoint {saved('mistral: sliding_window')} --train-iters 2"
    for _ in range(2):
        train(start, f"--save {tmp_path}/a --load {tmp_path}/a --exit-interval 1")
    train(f"--pretrained-checkpoint {tmp_path}/a --train-iters 1 --save {tmp_path}/b")
    convert("--to-hf", tmp_path / "theirs", "--load", tmp_path / "b")
    assert load(tmp_path / "theirs").config.model_type == "mistral"


@pytest.mark.parametrize(
    ("given", "scaling"),
    [
        ({}, "yarn"),
        ({"rotary_scaling_factor": 4}, "yarn"),
        ({"position_embedding_type": "rope"}, None),
        ({"use_rope_scaling": True}, "llama3"),
    ],
)
def test_a_flag_that_chooses_a_scaling_replaces_the_pretrained_one(given, scaling):
    yarn = "--position-embedding-type yarn --rotary-scaling-factor 2 --yarn-beta-fast 9"
    flags = f"--num-layers 1 --hidden-size 8 --num-attention-heads 2 {LLAMA} {yarn}"
    model = ModelConfig.from_stored(
        parse_flags("", ModelConfig, flags.split()).canonical_under(given)
    )
    assert (model.rope_scaling, model.unused_flags()) == (scaling, [])


def test_longrope_shows_as_a_change_when_it_comes_and_when_it_goes():
    plain, scaled = read("phi3"), read("phi3", rope_scaling={"type": "longrope", **FACTORS})
    assert "longrope_long_factors" in changed_flags(plain.canonical(), scaled.canonical())
    assert "--longrope-long-factors" in changes_to(scaled, plain)[0]


def test_a_new_scaling_spares_the_windows_of_olmo_3():
    trained = read("olmo3")
    given = {"position_embedding_type": "yarn", "rotary_scaling_factor": 8.0}
    model = ModelConfig.from_stored(trained.canonical_under(given))
    theirs = read("olmo3", rope_scaling={"rope_type": "yarn", "factor": 8.0, L: 4096})
    assert model.canonical() == theirs.canonical()
    assert "--window-rotary-base" not in changes_to(trained, model)[0]


def test_a_finished_run_is_unchanged_by_another_spelling_of_its_model(tmp_path):
    run = f"{LLAMA} --use-rope-scaling --train-iters 1 --save {tmp_path} --load {tmp_path}"
    train(run, "--window-size (4,0)")
    respelt = "--window-size 4,0 --rope-original-max-position-embeddings 8192"
    assert on_ranks(lambda job, world: job.resume.changes, run, respelt) == [{}]


@pytest.mark.parametrize(("positions", "written", "more"), [(8, 16, {}), (32, 32, {"factor": 2})])
def test_phi3_is_written_as_transformers_4_demands(positions, written, more):
    rope = {"type": "longrope", **FACTORS}
    model = read(
        "phi3", max_position_embeddings=positions, rope_scaling=rope | {"factor": 2}, **{L: 8}
    )
    config = FAMILIES["phi3"].write_config(model)
    assert (config["max_position_embeddings"], config["rope_scaling"]) == (written, rope | more)
    assert FAMILIES["phi3"].obstacle(model) is None


def test_gemma_2_names_its_activation_as_vllm_reads_it():
    assert FAMILIES["gemma2"].write_config(read("gemma2"))["hidden_act"] == "gelu_pytorch_tanh"


@pytest.mark.parametrize(("name", "warns"), [("olmo3", True), ("gemma3", False)])
def test_an_export_that_transformers_4_would_misread_says_so(name, warns):
    source = HuggingFaceModel(str(saved(name)))  # This OLMo 3 has two bases.
    assert any("Version 4" in each for each in Exported(source, source.family).notices()) == warns


def test_the_language_model_of_a_multimodal_gemma_is_read(tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 4, "patch_size": 2}
    text = random_model("gemma3")
    config = transformers.Gemma3Config(
        text_config=text.config.to_dict(), vision_config=vision, mm_tokens_per_image=4
    )
    whole = transformers.Gemma3ForConditionalGeneration(config).eval()
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path)
    assert_logits_are(whole, logits(tmp_path))
    assert "vision" in HuggingFaceModel(str(tmp_path)).notices[0]
    # Some versions of transformers save their own names for the modules.
    tensors = {name: each.clone() for name, each in whole.state_dict().items()}
    assert tensors.keys() != load_file(tmp_path / "model.safetensors").keys()
    save_file(tensors, tmp_path / "model.safetensors")
    assert_logits_are(whole, logits(tmp_path))


def test_yarn_on_trained_weights_needs_their_length(tmp_path):
    start, yarn = f"--train-iters 2 --save {tmp_path}", "--position-embedding-type yarn"
    train(start, LLAMA, "--exit-interval 1")
    for source in f"--pretrained-checkpoint {saved('llama')}", f"{LLAMA} --load {tmp_path}":
        with pytest.raises(UserError, match="add --rope-original-max-position-embeddings 16"):
            train(start, source, yarn, "--rotary-scaling-factor 2")
