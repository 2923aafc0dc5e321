"""PEFT loads an exported adapter, and the base model with it gives our logits."""

import json
import shutil
import warnings

import pytest
import torch
from safetensors.torch import load_file

from tests.harness import LLAMA, layout, perturbed, train
from tests.hf import chat_models
from tests.hf.hub import NAME, serving
from tests.hf.models import DENSE, FAMILIES, load, saved, transformers
from tests.hf.test_families import TOKENS, convert, logits
from tests.posttrain import rig

LORA = "--lora-rank 3 --lora-alpha 5 --lora-lr 3e-2 --lr 1e-2 --train-iters 2 --eval-iters 0"
ONLY = "--only-optimize-lora"


def trained(start, *flags, step="sft"):
    folder = rig.scratch()
    rig.run(step, f"{LORA} --pretrained-checkpoint {start} --save {folder}", *flags)
    return folder


def adapter_of(run, *flags):
    convert("--load", run, "--to-peft", folder := rig.scratch(), *flags)
    return folder


def config_of(adapter):
    return json.loads((adapter / "adapter_config.json").read_text())


def with_peft(adapter, kind="CausalLM", **options):
    """PEFT finds the base model by itself. It warns of any tensor that it misses."""
    import peft

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Found unexpected adapter keys: \S*embed_out\S* while")
        auto = getattr(peft, f"AutoPeftModelFor{kind}")
        return auto.from_pretrained(adapter, dtype=torch.float32, **options).eval()


def assert_gives_our_logits(adapter, run, base, tolerance=2e-5):
    model, ours = with_peft(adapter), logits(run)
    with torch.no_grad():
        assert (load(base)(TOKENS).logits - ours).abs().max() > 0.5
        torch.testing.assert_close(model(TOKENS).logits, ours, rtol=0, atol=tolerance)
        merged = model.merge_and_unload()
        torch.testing.assert_close(merged(TOKENS).logits, ours, rtol=0, atol=tolerance)


def _case(name, flags, is_quick):
    return pytest.param(name, flags, marks=[] if is_quick else [pytest.mark.slow])


@pytest.mark.parametrize(
    ("name", "flags"),
    [_case(name, ONLY, False) for name in FAMILIES]
    + [_case(name, "", name == "gpt2") for name in DENSE]
    + [
        _case("gpt2", "--lora-targets mlp.down blocks.1.attention", False),
        _case("llama", f"--lora-targets blocks.2.mlp {ONLY}", False),
        _case("llama", f"--lora-targets attention.qkv {layout(tp=2)}", False),
    ],
)
def test_the_base_model_with_the_adapter_gives_our_logits(name, flags):
    run = trained(saved(name), flags)
    assert_gives_our_logits(adapter := adapter_of(run), run, saved(name))
    keys = load_file(adapter / "adapter_model.safetensors")
    assert all(".lora_" in key for key in keys) == (ONLY in flags)


@pytest.mark.slow
def test_trained_experts_are_refused():
    rig.run("sft", f"--pretrained-checkpoint {saved('mixtral')} --save {(full := rig.scratch())}")
    with pytest.raises(SystemExit, match=r"cannot carry routers or experts.*--to-hf"):
        adapter_of(trained(full), "--base-model", saved("mixtral"))


@pytest.mark.slow
def test_a_frozen_weight_in_16_bits_is_still_the_base_models():
    run = trained(saved("llama"), ONLY, "--bf16")
    config = config_of(adapter := adapter_of(run, "--dtype", "bfloat16"))
    assert config["modules_to_save"] is None
    assert config["target_modules"][:3] == ["q_proj", "k_proj", "v_proj"]
    assert_gives_our_logits(adapter, run, saved("llama"), tolerance=0.1)


@pytest.mark.slow
def test_ppo_exports_its_actor_or_the_moving_average():
    run = trained(saved("gpt2"), ONLY, "--enable-ema", step="ppo")
    assert_gives_our_logits(adapter_of(run), run, saved("gpt2"))
    merged = load(rig.export(run, rig.scratch(), "--ema"))
    with torch.no_grad():
        averaged = with_peft(adapter_of(run, "--ema"))(TOKENS).logits
        torch.testing.assert_close(averaged, merged(TOKENS).logits)
    assert (averaged - logits(run)).abs().max() > 0.1


@pytest.mark.slow
def test_a_model_of_ours_is_the_base_once_it_is_exported(tmp_path):
    flags = f"{LLAMA} --rotary-interleaved --apply-layernorm-1p --train-iters 1"
    train(flags, f"--save {tmp_path}/ours", customize=perturbed)
    run = trained(tmp_path / "ours")
    with pytest.raises(SystemExit, match=r"Export that with --to-hf, .* --base-model"):
        adapter_of(run)
    base = rig.export(tmp_path / "ours", tmp_path / "theirs")
    assert_gives_our_logits(adapter_of(run, "--base-model", base), run, base)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "llama"])
@pytest.mark.parametrize("flags", [ONLY, ""])
def test_a_reward_model_keeps_its_head(name, flags, capsys):
    adapter = adapter_of(run := trained(saved(name), flags, step="reward"))
    assert "num_labels=1 and pad_token_id=0" in capsys.readouterr().err
    model = with_peft(adapter, "SequenceClassification", num_labels=1, pad_token_id=0)
    with torch.no_grad():
        torch.testing.assert_close(model(TOKENS).logits, rig.classifier(run)(TOKENS).logits)


@pytest.mark.slow
@pytest.mark.parametrize("is_tied", [True, False])
def test_new_tokens_and_the_template_are_carried(is_tied, tmp_path, capsys):
    base = chat_models.base_model(tie_word_embeddings=is_tied)
    (tmp_path / "chat.jinja").write_text(chat_models.CHATML)
    chat = chat_models.turns("wrap", "the text")
    flags = *LORA.split(), ONLY, "--chat-template", tmp_path / "chat.jinja"
    run = chat_models.post_train("sft", base, [{"messages": chat}] * 4, *flags)
    adapter = adapter_of(run)
    assert f"resize_token_embeddings({chat_models.SIZE + 2})" in capsys.readouterr().err
    tokenizer = transformers.AutoTokenizer.from_pretrained(adapter)
    ids = tokenizer.apply_chat_template(chat, return_tensors="pt").input_ids
    assert ids.max() == chat_models.SIZE + 1
    with torch.no_grad():
        merged = load(chat_models.exported(run))
        torch.testing.assert_close(with_peft(adapter)(ids).logits, merged(ids).logits)


@pytest.mark.slow
@pytest.mark.parametrize("is_imported", [False, True])
def test_it_names_the_commit_that_was_trained_on(is_imported, tmp_path, monkeypatch):
    with serving(monkeypatch, tmp_path / "cache") as hub:
        commit, start = hub.push(saved("llama"), "step8"), f"{NAME}@step8"
        if is_imported:
            convert("--from-hf", start, "--save", start := tmp_path / "ours")
        run = trained(start, ONLY)
        hub.push(saved("gpt2"), "step8")
        config = config_of(adapter_of(run))
    assert (config["base_model_name_or_path"], config["revision"]) == (NAME, commit)


def test_what_an_adapter_cannot_carry_is_refused(tmp_path):
    base = shutil.copytree(saved("llama"), tmp_path / "base")
    run = trained(base, ONLY)
    merged = rig.export(run, tmp_path / "merged")
    base.rename(tmp_path / "moved")
    convert("--from-hf", merged, "--save", tmp_path / "whole")
    for start, flags, reason in [
        (run, [], "for the base model, .*--base-model"),
        (run, ["--base-model", merged], "not trained on .* another blocks.0.attention.qkv"),
        (run, ["--base-model", saved("gpt2")], "cannot carry"),
        (trained(saved("llama"), "--rotary-base 7"), [], "cannot carry .*--rotary-base"),
        (tmp_path / "whole", [], "not trained with --lora-rank"),
    ]:
        with pytest.raises(SystemExit, match=reason):
            convert("--load", start, "--to-peft", tmp_path / "adapter", *flags)
    assert not (tmp_path / "adapter").exists()
    with pytest.raises(SystemExit, match="holds a whole model"):
        convert("--load", run, "--to-peft", merged, "--base-model", saved("llama"), "--overwrite")
    moved = config_of(adapter_of(run, "--base-model", tmp_path / "moved"))
    assert moved["base_model_name_or_path"] == str(tmp_path / "moved")
