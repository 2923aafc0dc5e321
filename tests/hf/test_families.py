"""Every family gives transformers' logits, and comes back as it went."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from megatron import UserError
from megatron.cli import main
from megatron.engine.engine import Engine
from megatron.model.batch import MicroBatch
from megatron.parallel import boxes
from megatron.pretrained.hf import export
from megatron.training.reports.summary import describe
from tests.harness import (
    LLAMA,
    NO_DROPOUT,
    assert_same_tensors,
    layout,
    on_ranks,
    perturbed,
    train,
)
from tests.hf.models import FAMILIES, MIXTURES, VARIANTS, load, random_model, saved

TOKENS = torch.randint(101, (2, 16), generator=torch.Generator().manual_seed(0))


def logits_of(engine):
    positions = torch.arange(16).expand_as(TOKENS)
    batch = MicroBatch(TOKENS, TOKENS, torch.ones(2, 16), positions, None, 0)
    outputs = engine.outputs([batch], lambda head, x, _: head.whole_logits(x))
    return [each.numpy() for each in outputs]


def _logits(job, world):
    return logits_of(Engine(job.engines[0], world))


def logits(source, *flags):
    of_ranks = on_ranks(_logits, f"--train-iters 1 --pretrained-checkpoint {source}", *flags)
    return torch.tensor(of_ranks[-1][0])


def assert_logits_are(model, ours):
    with torch.no_grad():
        torch.testing.assert_close(ours, model(TOKENS).logits, rtol=1e-5, atol=1e-5)


def convert(*words):
    main(["convert", *map(str, words)])


def _case(name):
    is_slow = name in VARIANTS and VARIANTS[name][0] in MIXTURES
    return pytest.param(name, marks=[pytest.mark.slow] * is_slow)


@pytest.mark.parametrize("name", [*map(_case, FAMILIES | VARIANTS)])
def test_logits_and_the_round_trip(name, tmp_path, monkeypatch):
    monkeypatch.setattr(boxes, "_ELEMENTS_A_BAND", 1000)
    convert("--from-hf", saved(name), "--save", tmp_path / "ours")
    assert_logits_are(random_model(name), logits(tmp_path / "ours"))
    convert("--to-hf", tmp_path / "back", "--load", tmp_path / "ours")
    before, after = (load_file(f / "model.safetensors") for f in (saved(name), tmp_path / "back"))
    assert_same_tensors(after, before, rtol=0, atol=0)
    assert_logits_are(load(tmp_path / "back"), logits(saved(name)))


def test_16_bits_and_several_files_come_back_too(tmp_path, monkeypatch):
    model = random_model("llama").bfloat16()
    model.save_pretrained(tmp_path / "theirs", max_shard_size="20KB")
    monkeypatch.setattr(export, "_BYTES_A_FILE", 30_000)
    convert("--from-hf", tmp_path / "theirs", "--save", tmp_path / "ours")
    convert("--to-hf", tmp_path / "back", "--load", tmp_path / "ours")
    files = list((tmp_path / "back").glob("*.safetensors"))
    back = {name: tensor for file in files for name, tensor in load_file(file).items()}
    assert len(files) > 1 and load(tmp_path / "back")
    assert_same_tensors(back, dict(model.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("flags", "family"),
    [
        (layout(2, 2), "GPT-2"),
        (f"{layout(2, 1, 2)} {LLAMA}", "Llama"),
        (f"{layout(2)} --position-embedding-type rope --parallel-residual", "GPT-NeoX"),
    ],
    ids=["GPT-2", "Llama", "GPT-NeoX"],
)
def test_a_model_trained_here_exports_from_any_layout(flags, family, tmp_path):
    run = f"--train-iters 2 --make-vocab-size-divisible-by 128 {flags}"
    trained = train(run, f"--save {tmp_path}/ours", customize=perturbed)
    convert("--to-hf", tmp_path / "theirs", "--load", tmp_path / "ours")
    assert_logits_are(load(tmp_path / "theirs"), logits(tmp_path / "ours"))
    again = train("--train-iters 0", f"--pretrained-checkpoint {tmp_path}/theirs")
    assert_same_tensors(again.initial["weight"], trained.final["weight"], rtol=0, atol=0)
    summary = on_ranks(lambda job, _: describe(job), run, layout())[0]
    assert f"export  as {family}" in summary


@pytest.mark.parametrize(
    ("flags", "family", "reason"),
    [
        ("--swiglu --ffn-hidden-size 8", None, "GPT-2, OPT cannot express --glu-activation swiglu"),
        ("--group-query-attention", None, "GPT-2 cannot express --num-query-groups 1"),
        ("--kv-channels 4", "gpt2", "GPT-2 cannot express --kv-channels 4"),
        (f"{LLAMA} --rotary-percent 0.5", "llama", "Llama cannot express --rotary-percent 0.5"),
        (f"{LLAMA} --add-qkv-bias", "llama", "Llama cannot express --add-qkv-bias"),
        ("--position-embedding-type alibi", "bloom", "without --embed-layernorm"),
        ("", "opt", "OPT cannot express --position-offset 0"),
    ],
)
def test_what_no_family_can_express_is_refused_by_name(flags, family, reason, tmp_path):
    train("--train-iters 1", flags, f"--save {tmp_path}/ours")
    with pytest.raises(SystemExit, match=reason):
        choice = ["--family", family] if family else []
        convert("--to-hf", tmp_path / "theirs", "--load", tmp_path / "ours", *choice)
    assert [path.name for path in tmp_path.iterdir()] == ["ours"]


@pytest.mark.parametrize(
    ("name", "change", "reason"),
    [
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"n_layer": 3}, "transformer.h.3.*has no place"),
        ("gpt2", {"n_layer": 5}, "lacks transformer.h.4"),
        ("gpt2", {"n_layer": "4"}, "cannot use"),
        ("gpt2", {"vocab_size": 102}, r"wte.weight is \(101, 32\)"),
        ("gpt2", {"model_type": "t5"}, "of the type t5"),
        ("llama", {"tie_word_embeddings": True}, "has a head of its own"),
        ("opt", {"word_embed_proj_dim": 16}, r"embed_tokens.weight is \(101, 32\)"),
        ("opt", {"do_layer_norm_before": False}, "final_layer_norm.*has no place"),
        (
            "llama",
            {"rope_scaling": {"rope_type": "dynamic", "factor": 2}},
            "rope_scaling is dynamic",
        ),
        ("llama", {"hidden_act": "mish"}, "mish"),
    ],
)
def test_what_we_cannot_express_is_refused_by_name(name, change, reason, tmp_path):
    folder = shutil.copytree(saved(name), tmp_path / "theirs")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text("\ufeff" + json.dumps(config | change))
    with pytest.raises(SystemExit, match=reason):
        convert("--from-hf", folder, "--save", tmp_path / "ours")
    assert not list(tmp_path.glob("ours/iter*"))


def test_cut_and_misnamed_files_are_refused(tmp_path):
    folder = shutil.copytree(saved("gpt2"), tmp_path / "theirs")
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(SystemExit, match=r"model\.safetensors is damaged"):
        convert("--from-hf", folder, "--save", tmp_path / "ours")
    weights.rename(folder / "pytorch_model.bin")
    with pytest.raises(SystemExit, match=r"pytorch_model\.bin is damaged"):
        convert("--from-hf", folder, "--save", tmp_path / "ours")


def test_quantized_weights_are_refused_though_the_config_is_silent(tmp_path):
    folder = shutil.copytree(saved("gpt2"), tmp_path / "theirs")
    tensors, name = load_file(saved("gpt2") / "model.safetensors"), "transformer.wpe.weight"
    save_file(tensors | {name: tensors[name].to(torch.int8)}, folder / "model.safetensors")
    with pytest.raises(SystemExit, match="is quantized"):
        convert("--from-hf", folder, "--save", tmp_path / "ours")


def test_a_base_models_names_and_old_buffers_are_read(tmp_path):
    folder = shutil.copytree(saved("gpt2"), tmp_path / "theirs")
    tensors = load_file(saved("gpt2") / "model.safetensors")
    bare = {name.removeprefix("transformer."): each for name, each in tensors.items()}
    save_file(bare | {"h.0.attn.bias": torch.ones(4)}, folder / "model.safetensors")
    assert torch.equal(logits(folder), logits(saved("gpt2")))


def test_flags_may_change_dropout_but_not_shapes():
    start = f"--train-iters 1 --pretrained-checkpoint {saved('gpt2')}"
    assert train(start).losses != train(start, NO_DROPOUT).losses
    with pytest.raises(UserError, match=r"--num-layers is 2, but .* has 4"):
        train(start, "--num-layers 2")
    with pytest.raises(UserError, match="the tokenizer has 200 ids"):
        train(start, "--vocab-size 200")


@pytest.mark.parametrize("how", ["--pretrained-checkpoint {0}/theirs", "--load {0}/ours"])
def test_an_update_of_nothing_leaves_the_loaded_weights(how, tmp_path):
    shutil.copytree(saved("gpt2"), tmp_path / "theirs")
    convert("--from-hf", tmp_path / "theirs", "--save", tmp_path / "ours")
    run = train(how.format(tmp_path), layout(dp=2), "--train-iters 2 --bf16 --zero-stage 2 --lr 0")
    words = random_model("gpt2").transformer.wte.weight.detach()
    assert torch.equal(run.final["weight"]["embedding.words"], words)
    assert_same_tensors(run.final["weight"], run.initial["weight"], rtol=0, atol=0)


def test_a_run_resumes_in_preference_to_the_pretrained_model(tmp_path):
    run = f"--train-iters 4 --pretrained-checkpoint {saved('llama')}"
    parts = [train(run, f"--save {tmp_path} --load {tmp_path} --exit-interval 2") for _ in "ab"]
    assert parts[0].losses + parts[1].losses == train(run).losses


@pytest.mark.parametrize("name", ["gpt_neox", "llama"])
def test_six_steps_under_tp2_and_pp2_follow_transformers(name):
    flags = f"--train-iters 6 --pretrained-checkpoint {saved(name)} {NO_DROPOUT}"
    run = train(flags, layout(2, 2))
    (samples,) = on_ranks(lambda job, _: job.corpus.train.read(torch.arange(48).numpy()), flags)
    model, losses, norms = random_model(name), [], []
    groups = [
        {"params": [w for w in model.parameters() if w.ndim == ndim], "weight_decay": decay}
        for ndim, decay in [(1, 0), (2, 0.01)]
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-3)
    for text in torch.tensor(samples).split(8):
        loss = torch.nn.functional.cross_entropy(model(text[:, :-1]).logits.mT, text[:, 1:])
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item())
        optimizer.step()
        optimizer.zero_grad()
    assert run.losses == pytest.approx(losses, rel=1e-5) and losses[-1] < 0.98 * losses[0]
    assert run.norms == pytest.approx(norms, rel=1e-4)
