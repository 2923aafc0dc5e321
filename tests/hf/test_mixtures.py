"""What is particular to mixtures of experts: their files' forms, the bias, and their settings."""

import dataclasses
import json
import math
import shutil
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from megatron import UserError
from megatron.model.gpt import gpt
from megatron.model.sketch import weight_shapes
from megatron.parallel.boxes import Box
from megatron.pretrained.foreign.lazy import Lazy
from megatron.pretrained.hf import export
from megatron.pretrained.hf.families import FAMILIES
from megatron.pretrained.hf.source import HuggingFaceModel
from megatron.pretrained.hf.stored_forms import dequantized
from tests.harness import assert_same_tensors, on_ranks, record, train
from tests.hf.models import MIXTURES, load, random_model, saved, transformers
from tests.hf.test_configs import read
from tests.hf.test_families import assert_logits_are, convert, logits

BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"
EP2 = "--expert-model-parallel-size 2 --nproc 2"


def tensors_in(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def weights_of(folder):
    source = HuggingFaceModel(str(folder))
    return {n: source.read(n, Box.whole(s)) for n, s in (source.shapes | source.buffers).items()}


def deepseek_with(folder, tensors, **entries):
    shutil.copytree(saved("deepseek_v3"), folder)
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | entries))
    return folder


@pytest.mark.parametrize("name", ["mixtral", "deepseek_v3"])
def test_the_stacks_of_transformers_5_are_read_too(name, tmp_path):
    random_model(name).save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.1.mlp.experts.gate_up_proj" in tensors_in(tmp_path)
    assert_same_tensors(weights_of(tmp_path), weights_of(saved(name)), rtol=0, atol=0)


def _experts_read(job, world):
    keys, files = set(), job.resume.pretrained.files

    def noted(key, read, box):
        keys.add(key)
        return read(box)

    files |= {
        key: each._replace(read=partial(noted, key, each.read)) for key, each in files.items()
    }
    record(job, world)
    return {int(key.split(".")[5]) for key in keys if ".experts." in key}


@pytest.mark.slow
def test_a_rank_reads_only_its_own_experts():
    start = f"--train-iters 1 --pretrained-checkpoint {saved('olmoe')}"
    assert on_ranks(_experts_read, start, EP2) == [{0, 1, 2}, {3, 4, 5}]


def test_the_bias_stays_in_float32_among_16_bits(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "_BYTES_A_FILE", 20_000)
    before = tensors_in(saved("deepseek_v3"))
    before = {name: each if "bias" in name else each.bfloat16() for name, each in before.items()}
    convert("--from-hf", deepseek_with(tmp_path / "theirs", before), "--save", tmp_path / "ours")
    convert("--to-hf", tmp_path / "back", "--load", tmp_path / "ours")
    assert_same_tensors(tensors_in(tmp_path / "back"), before, rtol=0, atol=0)
    assert torch.equal(load(tmp_path / "back").get_buffer(BIAS), before[BIAS])


@pytest.mark.parametrize(
    ("flags", "step"),
    [
        ("", 0),
        pytest.param("--moe-router-enable-expert-bias", 1e-3, marks=pytest.mark.slow),
        ("--moe-router-bias-update-rate 0.5", 0.5),
    ],
)
def test_an_imported_bias_moves_only_if_the_flags_ask(flags, step, tmp_path):
    convert("--from-hf", saved("deepseek_v3"), "--save", tmp_path / "start")
    train(f"--train-iters 1 --pretrained-checkpoint {tmp_path}/start --save {tmp_path}/ours", flags)
    convert("--to-hf", tmp_path / "back", "--load", tmp_path / "ours")
    moved = tensors_in(tmp_path / "back")[BIAS] - tensors_in(saved("deepseek_v3"))[BIAS]
    assert moved.abs().max().item() == pytest.approx(step, rel=1e-3)


def test_layers_for_multi_token_prediction_are_left_out(tmp_path):
    tensors = tensors_in(saved("deepseek_v3")) | {"model.layers.4.eh_proj.weight": torch.ones(2)}
    folder = deepseek_with(tmp_path / "one", tensors, num_nextn_predict_layers=1)
    assert weights_of(folder).keys() == weights_of(saved("deepseek_v3")).keys()
    assert "multi-token prediction" in HuggingFaceModel(str(folder)).notices[0]
    with pytest.raises(UserError, match=r"layers\.4\.eh_proj.*has no place"):
        weights_of(deepseek_with(tmp_path / "none", tensors, num_nextn_predict_layers=0))


def test_fp8_weights_are_read_times_their_scales(tmp_path):
    stored, meant = tensors_in(saved("deepseek_v3")), tensors_in(saved("deepseek_v3"))
    for name in [name for name in meant if "_proj" in name]:
        rows, columns = meant[name].shape
        scales = torch.rand(math.ceil(rows / 5), math.ceil(columns / 8)) + 0.5
        stored |= {name: meant[name].to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
        meant[name] = stored[name].float() * scales.kron(torch.ones(5, 8))[:rows, :columns]

    def weights(folder, tensors, **scheme):
        return weights_of(deepseek_with(tmp_path / folder, tensors, quantization_config=scheme))

    fp8 = {"quant_method": "fp8", "weight_block_size": [5, 8]}
    assert_same_tensors(weights("a", stored, **fp8), weights("b", meant), rtol=0, atol=0)
    with pytest.raises(UserError, match="float8_e4m3fn without scales"):
        weights("c", stored)
    with pytest.raises(UserError, match="weight_block_size makes it"):
        weights("d", stored, **fp8 | {"weight_block_size": [8, 5]})
    with pytest.raises(UserError, match="is quantized"):
        weights("e", stored, quant_method="fp8")


@given(st.lists(st.integers(1, 7), min_size=2, max_size=3), st.integers(1, 4), st.data())
def test_any_box_of_an_fp8_tensor_has_its_blocks_scales(shape, step, data):
    steps = (1, step, 3)[-len(shape) :]
    scales = torch.rand([math.ceil(size / n) for size, n in zip(shape, steps, strict=True)])
    tensors = {
        name: Lazy(tuple(x.shape), lambda box, x=x: x[box.within(Box.whole(x.shape))])
        for name, x in {"w": torch.ones(shape), "w_scale_inv": scales}.items()
    }
    offset = tuple(data.draw(st.integers(0, size - 1)) for size in shape)
    box = Box(
        offset, tuple(data.draw(st.integers(1, a - b)) for a, b in zip(shape, offset, strict=True))
    )
    expected = scales.kron(torch.ones(steps))[box.within(Box.whole(shape))]
    assert torch.equal(dequantized(tensors, (step, 3))["w"].read(box), expected)


@pytest.mark.parametrize(
    ("kind", "entries", "reason"),
    [
        ("mixtral", {"router_jitter_noise": 0.01}, "router_jitter_noise"),
        ("mixtral", {"num_local_experts": 1}, "num_local_experts is 1"),
        ("olmoe", {"clip_qkv": 8.0}, "clip_qkv"),
        ("olmoe", {"norm_topk_prob": "false"}, "must be true or false"),
        ("qwen3_moe", {"num_experts": 4, "num_local_experts": 8}, "one setting for both"),
        ("qwen3_moe", {"decoder_sparse_step": 0}, "decoder_sparse_step is 0"),
        ("qwen2_moe", {"mlp_only_layers": ["1"]}, "mlp_only_layers must be"),
        ("deepseek_v3", {"topk_group": 2}, "its best 2 experts"),
        ("deepseek_v3", {"norm_topk_prob": False}, "only norm_topk_prob True"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"rope_interleave": None}, "rope_interleave"),
        ("deepseek_v3", {"n_group": None}, "n_group is None"),
        ("deepseek_v3", {"n_shared_experts": 0}, "n_shared_experts is 0"),
        ("deepseek_v3", {"rope_scaling": {"type": "yarn", "mscale_all_dim": 1}}, "and an mscale"),
    ],
)
def test_a_key_that_we_cannot_follow_is_refused_by_name(kind, entries, reason):
    with pytest.raises(UserError, match=reason):
        read(kind, **entries)


@pytest.mark.parametrize(
    ("kind", "changes", "obstacle"),
    [
        ("mixtral", {"moe_aux_loss_coeff": (0.1,), "moe_router_topk_scaling_factor": 1.0}, None),
        ("mixtral", {"moe_ffn_hidden_size": 5}, None),
        ("mixtral", {"moe_router_pre_softmax": True}, "--moe-router-pre-softmax"),
        ("mixtral", {"moe_layer_freq": "2"}, "--moe-layer-freq"),
        ("olmoe", {"kv_channels": 4}, "--kv-channels 4"),
        ("qwen2_moe", {"moe_shared_expert_intermediate_size": None}, "--moe-shared-expert"),
        ("deepseek_v3", {"moe_router_topk_scaling_factor": None}, None),
        ("deepseek_v3", {"moe_router_group_topk": 2}, "its best 2 experts"),
        ("deepseek_v3", {"moe_shared_expert_intermediate_size": 100}, "intermediate-size 100"),
        ("deepseek_v3", {"moe_router_enable_expert_bias": False}, "without --moe-router-enable"),
        ("deepseek_v3", {"latent_norm_epsilon": 1e-5}, "--latent-norm-epsilon"),
        ("deepseek_v3", {"softmax_scale": 0.5}, "--softmax-scale"),
        ("deepseek_v3", {"rotary_scaling_factor": 4, "mscale": 2, "mscale_all_dim": 0.5}, None),
    ],
)
def test_an_export_must_keep_the_routing(kind, changes, obstacle):
    found = FAMILIES[kind].obstacle(dataclasses.replace(read(kind), **changes))
    assert found is None if obstacle is None else obstacle in found


@pytest.mark.slow
@pytest.mark.parametrize("name", MIXTURES)
def test_a_run_under_ep_exports(name, tmp_path):
    start = f"--train-iters 2 --pretrained-checkpoint {saved(name)} --save {tmp_path}/ours"
    train(start, EP2, "--moe-aux-loss-coeff 0.1 --moe-router-bias-update-rate 0.05 --zero-stage 3")
    convert("--to-hf", tmp_path / "back", "--load", tmp_path / "ours")
    assert_logits_are(load(tmp_path / "back"), logits(tmp_path / "ours"))


@pytest.mark.slow
def test_published_configs_give_transformers_parameters(megatron_data, tmp_path):
    if not (folder := megatron_data.parent / "hf-configs").is_dir():
        pytest.skip(f"needs the published configs in {folder}")
    paths = list(folder.glob("*.json"))
    assert len(paths) >= len(MIXTURES)
    for path in paths:
        shutil.copy(path, tmp_path / "config.json")
        source = HuggingFaceModel(str(tmp_path))
        with torch.device("meta"):
            config = transformers.AutoConfig.from_pretrained(tmp_path, trust_remote_code=False)
            theirs = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
        shapes = weight_shapes(gpt(source.model, 1), source.model)
        assert sum(map(math.prod, shapes.values())) == theirs.num_parameters()
        assert source.family.obstacle(source.model) is None
