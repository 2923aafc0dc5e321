import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron import UserError
from megatron.config.flags.command_line import read_request
from tests.harness import command

FP16 = {"enabled": True, "loss_scale": 0, "initial_scale_power": 12, "loss_scale_window": 500}


def request_of(folder, content, flags=""):
    path = folder / "ds_config.json"
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return read_request(
        command(f"--train-iters 1 --deepspeed --deepspeed_config {path}", flags), {}
    )


def test_the_file_wins_and_the_log_says_so(tmp_path):
    content = {"gradient_clipping": 2, "zero_optimization": {"stage": 2}, "fp16": FP16}
    request = request_of(tmp_path, content, "--fp16 --loss-scale 12 --zero-stage 1")
    config, said = request.config, "\n".join(request.notices)
    assert (config.optimizer.clip_grad, config.parallel.zero_stage) == (2, 2)
    precision = config.precision
    assert precision.has_dynamic_scale
    assert (precision.initial_loss_scale, precision.loss_scale_window) == (4096, 500)
    for words in "--loss-scale is dynamic, not 12", "--zero-stage is 2, not 1", "2.0, not 0.5":
        assert words in said


def test_absent_keys_have_deepspeeds_defaults(tmp_path):
    fp16 = {"enabled": True, "consecutive_hysteresis": False}
    config = request_of(tmp_path, {"fp16": fp16}, "--fp16 --clip-grad 1").config
    assert (config.optimizer.clip_grad, config.precision.initial_loss_scale) == (1, 2**16)
    said = request_of(tmp_path, {"steps_per_print": 10}).notices[0]
    assert "has no gradient_clipping and wins: --clip-grad is 1.0, not 0.5" in said


def test_a_file_turns_clipping_off_aloud(tmp_path):
    request = request_of(tmp_path, {"steps_per_print": 10, "gradient_clipping": 0})
    assert request.config.optimizer.clip_grad == 0
    assert "which turns --clip-grad off" in request.notices[0]
    assert "no effect here: ds_config.json:steps_per_print" in request.notices[1]


def test_offload_optimizer_is_our_offload(tmp_path):
    content = {"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}}}
    assert request_of(tmp_path, content).config.optimizer.optimizer_cpu_offload


@pytest.mark.parametrize(
    "text",
    [
        b'\xef\xbb\xbf{"train_batch_size": 8, "gradient_clipping": 0.5}',
        b'\r\n{\r\n\r\n  "train_batch_size": 8,\r\n  "gradient_clipping": 0.5\r\n}\r\n\r\n',
        b'{"train_batch_size": 0.8e1, "gradient_clipping": 5e-1}',
        b'{"train_batch_size": "auto", "gradient_clipping": "AUTO", "bf16": {"enabled": "auto"}}',
        b'{"Train_Batch_Size": 8, "gradient_clipping": 0.5, "amp": {"enabled": false}}',
        '{"train_batch_size": 8, "gradient_clipping": 0.5}'.encode("utf-16"),
    ],
    ids=["bom", "crlf", "exponents", "auto", "case", "utf-16"],
)  # fmt: skip
def test_files_as_people_save_them(tmp_path, text):
    request = request_of(tmp_path, text)
    assert (request.config.optimizer.clip_grad, request.notices) == (0.5, ())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"train_batch_size": 16}, "16, but --global-batch-size is 8"),
        ({"gradient_accumulation_steps": 2}, "at DP 1 need 4"),
        ({"fp16": FP16}, "true, but --fp16 is not given"),
        ({"curriculum_learning": {"enabled": True}}, "curriculum_learning.* not supported"),
        ({"scheduler": {"type": "WarmupLR"}}, "Use the --lr flags"),
        ({"gradient_cliping": 1}, "Did you mean gradient_clipping"),
        ({"gradient_clipping": "high"}, "Write a number"),
        ({"zero_optimization": {"stage": 5}}, "one of 0, 1, 2, 3"),
        ({"zero_optimization": {"zero_quantized_weights": True}}, "not supported"),
        ({"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}, "Write cpu or none"),
        ({"fp16": {"consecutive_hysteresis": True}}, "not supported. Write false"),
        (b'{"a": 1,}', "not valid JSON: .* line 1 column"),
        (b"", "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b" " * 2**21, "over 1 MiB"),
    ],
    ids=range(15),
)
def test_what_would_change_results_or_cannot_be_read_is_refused(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        request_of(tmp_path, content)


keys = st.sampled_from(
    ["fp16", "enabled", "zero_optimization", "stage", "train_batch_size", "loss_scale", "x"]
)
leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4)
values = st.recursive(leaves, lambda inner: st.lists(inner) | st.dictionaries(keys, inner))


@given(content=st.dictionaries(keys, values))
def test_any_json_is_read_or_refused_cleanly(tmp_path_factory, content):
    try:
        assert request_of(tmp_path_factory.getbasetemp(), content, "--fp16").config.precision.fp16
    except UserError as error:
        assert not any("\n" in problem for problem in error.args)
