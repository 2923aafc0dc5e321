"""The flags for experts of Megatron-LM and of deepspeedai's Megatron-DeepSpeed."""

import pytest

from megatron import UserError
from megatron.config.changes import changes_to
from megatron.config.flags.command_line import read_plan_request, read_request
from megatron.config.flags.flag_file import as_yaml
from megatron.config.flags.foreign import foreign_flags
from tests.harness import command

DROPLESS = "--disable-moe-token-dropping"
TOP_1 = "--moe-router-topk 1 --moe-router-pre-softmax"


def request_of(*flags, inherit=dict):
    return read_request(command("--train-iters 1 --num-layers 5", *flags), {}, inherit)


def with_experts(given):
    """Stands for a --pretrained-checkpoint that has them."""
    return {"num_experts": 4, **given}


@pytest.mark.parametrize(
    "name", [name for name, each in foreign_flags().items() if each.kind == "refused_with_experts"]
)
def test_what_would_change_a_mixture_is_refused_and_spares_a_dense_model(name):
    flag = name + " 2" * foreign_flags()[name].count
    assert request_of(flag).notices == (f"These have no effect here: {name}",)
    assert name in request_of(flag, "--pretrained-checkpoint dense").notices[-1]
    with pytest.raises(UserError, match=f"{flag} is not supported"):
        request_of(flag, "--num-experts 4")
    with pytest.raises(UserError, match=f"{flag} is not supported"):
        request_of(flag, "--pretrained-checkpoint mixture", inherit=with_experts)


def test_a_dense_model_reports_the_flags_of_both():
    flags = f"--num-experts 1 1 --topk 2 --moe-router-load-balancing-type sinkhorn {DROPLESS}"
    request = request_of(flags)
    assert not request.config.model.experts
    (notice,) = request.notices
    assert {word for word in flags.split() if word.startswith("--")} == {*notice.split()[5:]}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("", f"{TOP_1} --moe-layer-freq [0,1,0,1,0] --moe-aux-loss-coeff 0.1"),
        (
            "--topk 2 --disable-moe-top2-2nd-expert-sampling --expert-interval 1 "
            "--moe-loss-coeff 0.01 --moe-train-capacity-factor 2 --mlp-type standard",
            "--moe-aux-loss-coeff 0.01",
        ),
        (
            "--num-experts 1 4 --topk 3 --moe-loss-coeff 0",
            "--moe-router-topk 3 --moe-layer-freq [0,0,0,1,0]",
        ),
        (
            "--expert-interval 3 --moe-router-topk 4 --moe-aux-loss-coeff 0.5",
            "--moe-router-topk 4 --moe-layer-freq [0,0,1,0,0] --moe-aux-loss-coeff 0.5",
        ),
    ],
)
def test_deepspeedais_flags_act_with_its_defaults(theirs, ours):
    request = request_of("--num-experts 4", DROPLESS, theirs)
    a, b = request.config.model, request_of("--num-experts 4", ours).config.model
    assert (a.canonical(), a.balancing) == (b.canonical(), b.balancing)
    assert request.notices[0].startswith("--num-experts is read as in deepspeedai's fork")


@pytest.mark.parametrize(("flag", "etp"), [("", 1), ("--enable-expert-tensor-parallelism", 2)])
def test_deepspeedais_layout(flag, etp):
    flags = "--num-experts 4 --moe-expert-parallel-size 2 --tensor-model-parallel-size 2 --nproc 4"
    topology = request_of(flags, DROPLESS, flag).topology
    assert (topology.ep, topology.etp) == (2, etp)


def test_a_command_with_flags_of_its_own_takes_the_list_too():
    request, _ = read_plan_request(command("--train-iters 1 --num-experts 1 1"))
    assert request.config.model.num_experts == 1


def test_a_trained_model_gets_none_of_deepspeedais_defaults():
    flags = "--pretrained-checkpoint mixture --moe-loss-coeff 0.5 --create-moe-param-group"
    model = request_of(flags, inherit=with_experts).config.model
    assert model.moe_router_topk == 2 and all(model.expert_layers)
    assert model.balancing == {"aux_loss": 0.5}


def test_deepspeed_with_a_flag_of_megatron_lm_is_read_as_megatron_lms():
    assert all(
        request_of("--num-experts 4 --deepspeed --moe-router-topk 2").config.model.expert_layers
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--deepspeed", f"because of --deepspeed.*Add {DROPLESS}, or --moe-router-topk 2"),
        ("--create-moe-param-group", rf"because of --create-moe-param-group.*Add {DROPLESS}\.$"),
        (f"{DROPLESS} --topk 2", "Add --disable-moe-top2-2nd-expert-sampling"),
        (f"{DROPLESS} --topk 3 --moe-router-topk 4", "set the same thing, and differ"),
        (f"{DROPLESS} --topk 0", "--topk is 0, but must be at least 1"),
        (f"{DROPLESS} --num-experts 2 4", "differs between blocks"),
        (f"{DROPLESS} --num-experts 4 4 4", "has 3 values, but --expert-interval 2 gives"),
        (f"{DROPLESS} --expert-interval 6", "leaves no block with experts"),
        ("--num-experts 4 -1", "--num-experts is -1"),
        ("--moe-router-load-balancing-type sinkhorn", "depend on the layout"),
    ],
)
def test_what_cannot_be_followed_is_refused(flags, message):
    with pytest.raises(UserError, match=message):
        request_of("--num-experts 4", flags)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--micro-batch-size 1", None),
        ("--micro-batch-size 2 --moe-aux-loss-samples 2", None),
        ("--micro-batch-size 2 --moe-aux-loss-samples 1", None),
        ("--micro-batch-size 2 --moe-router-load-balancing-type seq_aux_loss", None),
        ("--micro-batch-size 2", "add --moe-aux-loss-samples 2"),
        ("--moe-router-load-balancing-type global_aux_loss", "the last step's loads"),
        ("--micro-batch-size 1 --moe-layer-recompute", "use --recompute-granularity full"),
    ],
)
def test_a_difference_from_megatron_lm_is_said_once(flags, said):
    notices = request_of("--num-experts 4 --moe-aux-loss-coeff 0.01", flags).notices
    assert sum(said in each for each in notices) == 1 if said else notices == ()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", "num-experts: 4\n{0}: [aux_loss, seq_aux_loss]\n{1}: [1e-2, 0.5]"),
        ("a.yaml", "num-experts: [4]\n{0}: aux_loss SEQ_AUX_LOSS\n{1}: 1e-2 0.5"),
        ("a.toml", "num_experts = 4\n{0} = ['aux_loss', 'seq_aux_loss']\n{1} = [1e-2, 0.5]"),
    ],
)
def test_a_file_gives_the_lists(name, text, tmp_path):
    (file := tmp_path / name).write_text(
        text.format("moe-router-load-balancing-type", "moe-aux-loss-coeff")
    )
    model = request_of(f"--config {file}").config.model
    assert (model.experts, model.balancing) == (4, {"aux_loss": 0.01, "seq_aux_loss": 0.5})


def test_the_flags_that_repeat_a_command_of_deepspeedais_are_ours(tmp_path):
    request = request_of("--num-experts 4 4 --deepspeed", DROPLESS)
    (file := tmp_path / "flags.yaml").write_text(as_yaml(request.flags))
    assert read_request(["--config", str(file)], {}).config == request.config


@pytest.mark.parametrize("lifted", ["", "--moe-router-num-groups 2 --moe-router-group-topk 2"])
def test_weights_that_lose_their_groups_are_said_to(lifted):
    trained = request_of("--num-experts 4 --moe-router-num-groups 2 --moe-router-group-topk 1")
    request = request_of("--num-experts 4", lifted)
    (notice,) = changes_to(trained.config.model, request.config.model)
    assert "--moe-router-group-topk 1 -> unset" in notice and not request.notices


@pytest.mark.parametrize(("layers", "width"), [("1", 8), ("2", 24)])
def test_an_own_mlp_in_a_mixture_has_the_same_width_in_later_commands(layers, width):
    flags = "--num-experts 4 --moe-ffn-hidden-size 8 --ffn-hidden-size 24 --moe-layer-freq"
    request = request_of(flags, layers)
    model = request.config.model
    assert model.ffn_size == model.from_stored(model.canonical()).ffn_size == width
    assert bool(request.notices) == (width == 8)
