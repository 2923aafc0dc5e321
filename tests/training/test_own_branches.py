"""The Python API inside a block: branches, auxiliary losses, metrics, state and update rules."""

import json
import re
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import megatron
from megatron import ColumnParallelLinear, RowParallelLinear, UserError
from megatron.cli import main
from megatron.data.indexed import IndexedDataset
from megatron.training.loop import Trainer
from megatron.training.verify import verify
from tests.harness import (
    EOD,
    NO_DROPOUT,
    ROOT,
    assert_same_run,
    assert_same_tensors,
    command,
    corpus,
    layout,
    on_ranks,
    record_trainer,
    train,
    train_once,
)
from tests.plain_gpt import PlainGpt
from tests.posttrain import rig

EXAMPLE = ROOT / "examples/own_branches.py"
CUSTOMIZE = f"--customize {EXAMPLE}:customize"
OWN = f"{CUSTOMIZE} --param-groups {EXAMPLE}:PARAM_GROUPS"
RUN = "--train-iters 3 --eval-iters 1 --eod-mask-loss --position-embedding-type rope"


class PlainExample(PlainGpt):
    """The example's model, from its description."""

    def attention(self, x, block, visible):
        name = f"{block}.attention"
        query, key, value, gate = (
            self.linear(x, f"{name}.{part}").unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for part in ("query", "key", "value", "gate")
        )
        query, key = (torch.stack([self.rotate(h) for h in t.unbind(1)], 1) for t in (query, key))
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        gated = mixed * (gate + self.weights[f"{name}.gate_bias"]).sigmoid()
        return self.linear(gated.transpose(1, 2).flatten(2), f"{name}.output")

    def mlp(self, x, block):
        units = self.linear(x, f"{block}.mlp.up").relu()
        self.units.append(units)
        return self.linear(units**2, f"{block}.mlp.down")


def recorded_with_samples(job, world):
    samples = [job.corpus.train.read(torch.arange(8 * n, 8 * n + 8).numpy()) for n in range(3)]
    return record_trainer(Trainer(job, world)), samples


def test_the_example_in_one_process_equals_plain_pytorch():
    ((_, batches),) = on_ranks(recorded_with_samples, RUN, OWN, NO_DROPOUT)
    run = train(RUN, OWN, NO_DROPOUT)
    weights = {name: each.clone().requires_grad_() for name, each in run.initial["weight"].items()}
    matrices = [w for name, w in weights.items() if w.ndim == 2 and name.startswith("blocks")]
    vectors = [w for w in weights.values() if w.ndim == 1]
    groups = [{"params": [weights["embedding.words"]]}, {"params": vectors, "weight_decay": 0}]
    adam, momenta = torch.optim.AdamW(groups, lr=1e-3), [torch.zeros_like(w) for w in matrices]
    model = PlainExample(weights, rotary_base=10_000, mask_eod=True)
    for number, (samples, record) in enumerate(zip(batches, run.iterations, strict=True)):
        samples, model.units = torch.as_tensor(samples), []
        loss = model.loss(samples)
        units = torch.stack(model.units)[:, samples[:, :-1] != EOD]
        grads = torch.autograd.grad(loss + 0.1 * units.mean((1, 2)).sum(), list(weights.values()))
        if number == 0:
            assert_same_tensors(run.first_gradients, dict(zip(weights, grads, strict=True)))
        assert record.stats.loss == pytest.approx(loss.item(), rel=1e-5)
        expected = {
            "mlp_l1": units.mean().item(),
            "active_units": (units > 0).float().mean().item(),
        }
        assert record.metrics == pytest.approx(expected, rel=1e-3)
        for weight, grad in zip(weights.values(), grads, strict=True):
            weight.grad = grad
        torch.nn.utils.clip_grad_norm_(weights.values(), 0.5)
        adam.step()
        with torch.no_grad():
            for weight, momentum in zip(matrices, momenta, strict=True):
                weight -= 3e-4 * (0.1 * weight + (0.9 * momentum + 0.1 * weight.grad).sign())
                momentum.copy_(0.99 * momentum + 0.01 * weight.grad)
    for name, weight in weights.items():  # A sign can differ where a gradient is all rounding.
        assert ((run.final["weight"][name] - weight).abs() > 1e-5).float().mean() < 0.01, name
    assert set(run.final["momentum"]) == {
        n for n in weights if n.endswith(".weight") and "norm" not in n
    }


def assert_same_metrics(actual, expected):
    for part in "iterations", "evaluations":
        for ours, theirs in zip(getattr(actual, part), getattr(expected, part), strict=True):
            assert theirs.metrics and ours.metrics == pytest.approx(theirs.metrics, rel=1e-3)


@pytest.mark.parametrize(
    "flags",
    [
        layout(tp=2, pp=2),
        f"{layout(tp=2, pp=2)} --sequence-parallel --checkpoint-activations "
        "--recompute-method block",
        f"{layout(pp=2, dp=2)} --zero-stage 3 --pipeline-schedule zb-v --micro-batch-size 1",
    ],
    ids=["tp-pp", "sequence-parallel", "zero3"],
)
def test_the_example_is_one_run_on_any_layout(flags):
    run, expected = train(RUN, OWN, flags), train_once(RUN, OWN)
    assert_same_run(run, expected)
    assert_same_metrics(run, expected)


class Centred(nn.Module):
    """Plain weights and a 3-D one, a loss on the residual stream, and state from a metric."""

    def __init__(self, context):
        super().__init__()
        self.up = context.weight(3, 32, 8, role="matrix", shard_dim=2, std=0.1)
        self.route = context.weight(32, 3, role="router", std=0.1)
        self.inner, self.scale = megatron.Mlp(context), nn.Parameter(torch.ones(32))
        self.register_buffer("centre", torch.zeros(()))
        self.mean = context.metric("mean", after_update=self.centre_on)
        self.size = context.auxiliary_loss("size", 3)

    def centre_on(self, mean):
        self.centre.fill_(mean)

    def forward(self, x, batch):
        y = self.inner(x * self.scale, batch) * (x @ self.route).sigmoid().sum(-1, keepdim=True)
        self.mean(y.mean(-1) + 1, batch)
        self.size(y.square().sum(-1), batch)
        return y - self.centre * x


def centred(gpt):
    return gpt.with_blocks(mlp=Centred, tokenwise=True)


@pytest.mark.parametrize("flags", ["", "--sequence-parallel --zero-stage 2"])
def test_state_that_follows_a_metric_is_the_same_on_any_layout_and_resumes(flags, tmp_path):
    run = partial(train, RUN, customize=centred)
    expected, chain = train_once(RUN, customize=centred), f"--save {tmp_path} --load {tmp_path}"
    first = run(layout(tp=2, dp=2), flags, chain, "--exit-interval 2")
    assert_same_tensors(first.initial, expected.initial, rtol=0, atol=0)
    assert_same_tensors(first.first_gradients, expected.first_gradients)
    assert first.losses + run(chain).losses == pytest.approx(expected.losses, rel=1e-5)
    assert first.iterations[1].metrics == pytest.approx(expected.iterations[1].metrics, rel=1e-4)
    values = expected.initial["weight"]["blocks.0.mlp.up"]
    assert len(values.unique()) == values.numel()


class GainOnColumns(nn.Module):
    def __init__(self, context, size=lambda context: 1):
        super().__init__()
        self.up, self.down = (
            ColumnParallelLinear(32, 64, context),
            RowParallelLinear(64, 32, context),
        )
        self.gain = nn.Parameter(torch.ones(size(context)))

    def forward(self, x, batch):
        return self.down(self.up(x).relu() * self.gain)


class SharedGate(nn.Module):
    def __init__(self, context, enters=True):
        super().__init__()
        self.up, self.gate = ColumnParallelLinear(32, 64, context), nn.Linear(32, 1)
        self.down = RowParallelLinear(64, 32, context)
        self.enter = context.to_tensor_parallel if enters else torch.clone
        self.size = context.auxiliary_loss("size")

    def forward(self, x, batch):
        return checkpoint(self.branch, x, batch, use_reentrant=False)

    def branch(self, x, batch):
        y = self.down(self.up(x) * self.enter(self.gate(x)))
        self.size(y.square().mean(-1), batch)
        return y

    def extra_repr(self):
        return str(self.gate.bias.item())


def shared_gate(gpt):
    return gpt.with_blocks(mlp=SharedGate, tokenwise=True)


@pytest.mark.parametrize("flags", ["", "--sequence-parallel"])
def test_a_value_that_all_columns_share_has_its_gradient_summed(flags):
    run = train(RUN, layout(tp=2), flags, customize=shared_gate)
    assert_same_run(run, train_once(RUN, customize=shared_gate))


class Reentrant(SharedGate):
    def forward(self, x, batch):
        return checkpoint(self.branch, x, batch, use_reentrant=True)


def zeroed(zero, context):
    zero((mlp := megatron.Mlp(context)).down.weight)
    return mlp


class Odd(nn.Module):
    def __init__(self, context, name="odd", width=64):
        super().__init__()
        self.up, self.loss = ColumnParallelLinear(32, width, context), context.auxiliary_loss(name)

    def forward(self, x, batch):
        if self.loss.name == "scalar":
            self.loss(x.sum(), batch)
        return self.up(x)


def own_share(context):
    return 64 // context.tp_group.size


def with_mlp(mlp, gpt):
    return gpt.with_blocks(mlp=mlp)


@pytest.mark.parametrize(
    ("mlp", "flags", "message"),
    [
        (GainOnColumns, layout(tp=2), r"gradient of blocks.0.mlp.gain differs .* partial=True"),
        (partial(GainOnColumns, size=own_share), layout(tp=2), "gain depends on the layout"),
        (partial(Odd, width=33), layout(tp=2), r"2 TP ranks cannot share .* \(33, 32\)"),
        (
            partial(SharedGate, enters=False),
            layout(2, 2),
            r"blocks.3 .* context.to_tensor_parallel",
        ),
        (Reentrant, "", "size would have no gradient"),
        (partial(zeroed, nn.init.zeros_), "", "down.weight has no values yet"),
        (partial(zeroed, lambda weight: weight.data.zero_()), "", "down.weight has no values yet"),
        (lambda context: nn.Linear(32, 32), "", r"forward\(x, batch\). It got Linear"),
        (nn.Identity(), "", "takes the context, .* It got Identity"),
        (Odd, "", r"Odd in blocks.0 must return one tensor .* \(2, 16, 32\)"),
        (partial(Odd, name="scalar"), "", r"scalar needs one value a token, .* \(2, 16\)"),
        (partial(Odd, name="loss"), "", "cannot be named 'loss'"),
        (partial(Odd, name="consumed_tokens"), "", "cannot be named 'consumed_tokens'"),
        (partial(Odd, name="a | b"), "", "cannot be named"),
    ],
    ids=range(14),
)
def test_a_mistake_in_a_branch_is_named(mlp, flags, message):
    with pytest.raises(UserError, match=message):
        train("--train-iters 1", flags, customize=partial(with_mlp, mlp))


RETURNING = """
import megatron

class R(megatron.UpdateRule):
    def update(self, weights, grad, state, step):
        return weights - grad

f = {"vector": megatron.ParamGroup(R())}
"""


class Unsummed(megatron.Mlp):
    def __init__(self, context):
        super().__init__(context)
        self.count = context.metric("columns")

    def forward(self, x, batch):
        self.count(torch.full(x.shape[:2], len(self.up.weight)), batch)
        return super().forward(x, batch)


def test_verify_finds_a_metric_that_depends_on_the_layout():
    with pytest.raises(UserError, match="columns is 64, but 128 in one process"):
        on_ranks(partial(verify, steps=1), RUN, layout(tp=2), customize=partial(with_mlp, Unsummed))


def notices(job, world):
    return job.notices


def test_flags_of_the_modules_that_were_replaced_are_named():
    flags = "--train-iters 1 --qk-layernorm --window-size 3,0 --activation relu"
    assert (
        "These have no effect on your own layers: --qk-layernorm --activation"
        in on_ranks(notices, flags, CUSTOMIZE)[0]
    )
    assert on_ranks(notices, flags) == [()]


@pytest.mark.parametrize(
    ("flag", "code", "message"),
    [
        ("--customize {}", "", "Write FILE.py:NAME"),
        ("--customize {}.py:f", "", "not a file"),
        ("--customize {}:f", "", "does not define"),
        ("--customize {}:f", "f = 1", "is no function"),
        ("--customize {}:f", "\n1 / 0", "line 2, raised ZeroDivisionError"),
        ("--customize {}:f", "def f(gpt): pass", "must return a PipeModel"),
        ("--param-groups {}:f", RETURNING, "R.update returns a value"),
        ("--param-groups {}:f", "f = {'matrices': 1}", "must be a dict from roles"),
        (
            "--param-groups {}:f",
            "from megatron import *\nf = {'matrix': ParamGroup(UpdateRule)}",
            "an instance",
        ),
    ],
    ids=range(9),
)
def test_a_mistake_in_a_file_of_code_is_named(flag, code, message, tmp_path):
    (path := tmp_path / "own.py").write_text(code)
    with pytest.raises(UserError, match=message):
        train("--train-iters 1", flag.format(path))


def test_the_log_shows_metrics_beside_megatrons_fields(capsys, tmp_path):
    main(["pretrain", *command(RUN, OWN, f"--log-interval 3 --metrics-file {tmp_path}/rows")])
    out, row = capsys.readouterr().out, json.loads((tmp_path / "rows").read_text().splitlines()[0])
    assert " lm loss: " in out and " lm loss PPL: " in out and out.count("| active_units: 0.") == 3
    assert 0 < row["mlp_l1"] < row["active_units"] < 1


def test_verify_and_plan_take_the_example(capfd):
    flags = command(RUN, OWN, layout(tp=2, pp=2), "--sequence-parallel --steps 2")
    said = subprocess.check_output([sys.executable, "-m", "megatron", "verify", *flags], text=True)
    assert "TP 2 x PP 2 x DP 1 matches one process" in said
    plans = []
    for flags in CUSTOMIZE, OWN:
        main(["plan", *command(RUN, flags, "--json")])
        plans.append(json.loads(capfd.readouterr().out))
    weights = train_once(RUN, OWN).final
    assert plans[0]["parameters"] == sum(each.numel() for each in weights["weight"].values())
    adam, lion = (plan["stages"][0]["optimizer_bytes"] for plan in plans)
    assert adam - lion == sum(each.nbytes for each in weights["momentum"].values())


SHIFT = """
import torch

class Shift(torch.nn.Module):
    def forward(self, x, batch):
        return torch.cat([0 * x[:, :1], x[:, :-1]], 1)

def customize(gpt):
    return gpt.with_blocks(mlp=lambda context: Shift())
"""


class PlainShift(PlainGpt):
    def mlp(self, x, block):
        return F.pad(x, (0, 0, 1, -1))


@pytest.mark.parametrize("mixes", [False, True], ids=["cached", "mixes positions"])
def test_generate_and_evaluate_run_own_branches(mixes, tmp_path, capfd):
    (tmp_path / "shift.py").write_text(SHIFT)
    own = f"--customize {tmp_path}/shift.py:customize" if mixes else CUSTOMIZE
    run = train(RUN, own, f"--init-method-std 0.3 --save {tmp_path}/model")
    plain = (PlainShift if mixes else PlainExample)(run.final["weight"], rotary_base=10_000)
    plain.units, prompts = [], [[5, 6, 7, 8], [9]]
    load = ["--load", str(tmp_path / "model"), "--device", "cpu"]
    with pytest.raises(SystemExit, match=f"that trained it: {re.escape(own)}"):
        main(["generate", *load, "--prompt", "1"])

    load += own.split()
    generating = f"--greedy --max-new-tokens 6 --genfile {tmp_path}/out --prompt".split()
    main(["generate", *load, *layout(tp=2, pp=2).split(), *generating, *map(rig.words, prompts)])
    for ids, line in zip(prompts, (tmp_path / "out").read_text().splitlines(), strict=True):
        found = json.loads(line)["ids"]
        logits = plain.logits(torch.tensor([ids + found]))[0, len(ids) - 1 : -1]
        assert found and found == logits.argmax(-1).tolist()

    capfd.readouterr()
    main(["evaluate", *load, "--data-path", str(corpus()), "--limit", "17", "--json"])
    ids = torch.tensor(IndexedDataset(corpus()).tokens[:17].tolist())
    loss = json.loads(capfd.readouterr().out)["loss"]
    assert loss == pytest.approx(plain.loss(ids[None]).item(), rel=1e-5)


TWICE = """
import torch, megatron

class Twice(megatron.Attention):
    def forward(self, x, batch):
        return super().forward(x, batch) - 0.5 * super().forward(x.flip(-1), batch)

class Doubled(megatron.ColumnParallelLinear):
    def forward(self, x):
        return 2 * super().forward(x)

class Counting(torch.nn.Module):
    def __init__(self, context):
        super().__init__()
        self.up, self.accuracy = Doubled(32, 32, context), context.metric("accuracy")

    def forward(self, x, batch):
        return self.up(x)

cached = lambda gpt: gpt.with_blocks(attention=Twice, tokenwise=True)
whole = lambda gpt: gpt.with_blocks(attention=Twice)
counting = lambda gpt: gpt.with_blocks(mlp=Counting)
doubled = lambda gpt: gpt.with_blocks(mlp=lambda context: Doubled(32, 32, context))
unnumbered = lambda gpt: megatron.PipeModel(
    tuple(megatron.LayerSpec(each.name, each.build, tied=each.tied) for each in gpt.layers), 32
)
"""


@pytest.fixture
def own(tmp_path):
    (tmp_path / "own.py").write_text(TWICE)
    return f"--customize {tmp_path}/own.py"


def test_attention_that_runs_twice_has_two_caches(own, tmp_path, capsys):
    train(RUN, f"{own}:whole --init-method-std 0.3 --save {tmp_path}/model")
    texts = []
    for name in "whole", "cached":
        flags = f"--load {tmp_path}/model {own}:{name} --greedy --max-new-tokens 8 --prompt 44"
        capsys.readouterr()
        main(["generate", "--device", "cpu", *flags.split()])
        texts.append(capsys.readouterr().out)
    assert texts[0] == texts[1] and len(texts[0].split()) > 4


def test_a_block_under_a_new_spec_keeps_its_window_or_is_refused(own):
    windowed = f"{RUN} --window-size 3,0"
    assert train(windowed, f"{own}:unnumbered").losses == train(windowed).losses
    with pytest.raises(UserError, match="Give its LayerSpec a layer_number"):
        train(windowed, f"{own}:unnumbered --window-attn-skip-freq 2")


def test_post_training_refuses_to_lose_a_users_code_or_metric(own):
    with pytest.raises(UserError, match=r"LoRA would lose the code that blocks\.0\.mlp adds"):
        rig.run("sft", f"{own}:doubled --lora-rank 2")
    with pytest.raises(UserError, match="has a metric named accuracy"):
        rig.run("reward", f"{own}:counting")


def test_own_code_counts_in_a_runs_identity_by_its_name_and_not_its_folder(own, tmp_path):
    chain = f"{RUN} --load {tmp_path}/base --finetune --save {tmp_path}/run --exit-interval 1"
    train(RUN, f"{own}:whole --save {tmp_path}/base")
    train(chain, f"{own}:whole")
    assert train(chain, f"{own.replace('/own.py', '/./own.py')}:whole").iterations[0].number == 2
    with pytest.raises(UserError, match=r"--customize own\.py:whole -> own\.py:cached"):
        train(chain, f"{own}:cached")


def test_a_last_layer_of_ones_own_cannot_generate(tmp_path):
    own = f"--customize {ROOT}/examples/own_layers.py:customize"
    train(f"--train-iters 1 --hidden-size 64 --save {tmp_path}", own)
    with pytest.raises(SystemExit, match="last layer, head, is your own"):
        main(["generate", "--load", str(tmp_path), *own.split(), "--prompt", "1"])


@pytest.fixture(scope="module")
def own_models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    train(RUN, OWN, NO_DROPOUT, f"--save {folder}/base")
    rig.run("reward", OWN, f"--pretrained-checkpoint {folder}/base --save {folder}/reward")
    return folder


@pytest.mark.parametrize(
    ("step", "flags"), [("sft", "--lora-rank 2"), ("reward", ""), ("dpo", ""), ("ppo", "")]
)
def test_post_training_with_the_example_is_one_run_on_any_layout(step, flags, own_models):
    flags += f" --pretrained-checkpoint {own_models}/base --train-iters 2"
    flags += f" --reward-checkpoint {own_models}/reward" * (step == "ppo")
    with pytest.raises(UserError, match="--customize"):
        rig.run(step, flags)
    expected, run = (rig.run(step, OWN, flags, each) for each in ("", layout(tp=2, pp=2)))
    assert_same_tensors(run.first_gradients, expected.first_gradients, atol=1e-5)
    assert run.losses == pytest.approx(expected.losses, rel=1e-3, abs=1e-5)
    first, alone = run.iterations[0].metrics, expected.iterations[0].metrics
    assert first["mlp_l1"] == pytest.approx(alone["mlp_l1"], rel=1e-4)
    if step == "dpo":  # The reference has the same branches, so no answer is ahead at first.
        assert first["margin"] == pytest.approx(0, abs=1e-6)
