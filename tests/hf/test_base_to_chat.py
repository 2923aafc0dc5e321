"""A base model of our own becomes a chat model, and is the same one in transformers."""

import json

import pytest

from tests.harness import LLAMA, assert_same_run, layout
from tests.hf.chat_models import (
    CHATML,
    SIZE,
    base_model,
    exported,
    generated,
    post_train,
    run,
    sentencepiece,
    tokenizer_of,
    turns,
)
from tests.hf.models import transformers
from tests.hf.test_behaviour import continued
from tests.posttrain import rig

CALL = {"type": "function", "function": {"name": "wrap", "arguments": {"width": 7}}}
WITH_CALL = [
    *turns("wrap it"),
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "ok"},
    {"role": "assistant", "content": "done"},
]
RECORDS = [{"messages": turns("fill", "the line")}, {"messages": WITH_CALL}]


@pytest.fixture
def template(tmp_path):
    (tmp_path / "chat.jinja").write_text(CHATML)
    return tmp_path / "chat.jinja"


def test_sft_with_a_new_template_then_dpo_then_the_export(template, tmp_path):
    sizes = """--num-layers 2 --hidden-size 32 --num-attention-heads 4 --seq-length 16 --mock-data
        --max-position-embeddings 160 --micro-batch-size 2 --train-iters 1 --lr 1e-3 --eval-iters 0
        --attention-dropout 0 --hidden-dropout 0 --device cpu"""
    base = "--tokenizer-model", sentencepiece(), "--save", tmp_path / "base"
    run("pretrain", *sizes.split(), *LLAMA.split(), *base)
    flags = "--chat-template", template, "--train-iters", 60, "--lr", 1e-2
    sft = post_train("sft", tmp_path / "base", RECORDS, *flags)
    pair = {"chosen": turns("fill", "the line"), "rejected": turns("fill", "no")}
    dpo = post_train("dpo", sft, [pair], "--lr", 1e-5)
    (ours,) = generated(dpo, "--chat", "--greedy", "--prompt", "fill")
    assert (ours["text"].strip(), ours["ids"][-1]) == ("the line", SIZE + 1)
    folder = exported(dpo)
    ids = tokenizer_of(folder).apply_chat_template(turns("fill"), add_generation_prompt=True)
    assert continued(folder, ids.input_ids) == ours["ids"]
    (call,) = generated(dpo, "--chat", "--greedy", "--prompt", "wrap it", "--max-new-tokens", 90)
    assert json.loads(call["text"]) == CALL["function"]


def test_a_template_that_no_record_would_use_is_refused(template):
    with pytest.raises(SystemExit, match="--chat-template would not be trained"):
        post_train(
            "sft", base_model(), [{"prompt": "a", "completion": "b"}], "--chat-template", template
        )


def test_the_policy_and_its_reference_grow_alike_on_any_layout(template, tmp_path):
    pairs = [{"chosen": turns(f"{n}", "yes"), "rejected": turns(f"{n}", "no")} for n in range(8)]
    flags = (
        f"--pretrained-checkpoint {base_model()} --chat-template {template} --train-iters 2 "
        f"--data-path {rig.write_jsonl(tmp_path / 'pairs.jsonl', pairs)} --split 1,0,0"
    )
    alone = rig.run("dpo", flags)
    assert alone.losses[0] == pytest.approx(0.693147)  # log 2, where both models are the same
    assert_same_run(rig.run("dpo", flags, layout(tp=2, pp=2)), alone)


def test_a_run_with_a_new_template_resumes_along_its_curve(template, tmp_path):
    data = rig.write_jsonl(tmp_path / "chats.jsonl", RECORDS[:1])
    flags = f"--pretrained-checkpoint {base_model()} --chat-template {template} --train-iters 4 "
    flags += f"--data-path {data} --split 1,0,0"
    saving = f"--save {tmp_path}/run --load {tmp_path}/run --exit-interval 2"
    first, second = (rig.run("sft", flags, saving) for _ in range(2))
    assert first.losses + second.losses == rig.run("sft", flags).losses


def test_a_run_that_read_only_the_tokenizer_model_of_a_folder_resumes(tmp_path):
    folder = base_model()
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").unlink()
    (folder / "megatron3d_tokenizer.json").unlink()
    flags = f"""--pretrained-checkpoint {folder} --mock-data --seq-length 8 --micro-batch-size 1
        --train-iters 2 --lr 1e-3 --eval-iters 0 --device cpu --exit-interval 1
        --save {tmp_path} --load {tmp_path}"""
    run("pretrain", *flags.split())
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    run("pretrain", *flags.split())
    assert (tmp_path / "iter_0000002/tokenizer/tokenizer.json").exists()


def test_all_three_steps_of_rlhf_share_the_new_template(template, tmp_path):
    pairs = [{"chosen": turns(f"{n}", "yes"), "rejected": turns(f"{n}", "no")} for n in range(40)]
    flags = f"""--pretrained-checkpoint {base_model()} --chat-template {template} --device cpu
        --data-path {rig.write_jsonl(tmp_path / "pairs.jsonl", pairs)} --split 1,0,0 --eval-iters 0
        --micro-batch-size 2 --train-iters 1 --lr 1e-3 --seq-length 48 --save {tmp_path}/run"""
    run("rlhf", *flags.split())
    theirs = tokenizer_of(exported(tmp_path / "run/ppo"))
    assert (theirs.chat_template, len(theirs)) == (CHATML, SIZE + 2)


def test_the_generation_file_outlives_a_run_that_loads_an_import(tmp_path):
    folder = base_model("gpt2", generation={"eos_token_id": [2, 7], "top_p": 0.5})
    run("convert", "--from-hf", folder, "--save", tmp_path)
    flags = f"""--num-layers 4 --hidden-size 32 --num-attention-heads 4 --seq-length 8 --mock-data
        --max-position-embeddings 160 --micro-batch-size 1 --train-iters 1 --lr 1e-3 --eval-iters 0
        --tokenizer-model {sentencepiece()} --device cpu --load {tmp_path} --save {tmp_path}"""
    run("pretrain", *flags.split())
    theirs = transformers.GenerationConfig.from_pretrained(exported(tmp_path))
    assert (theirs.eos_token_id, theirs.top_p) == ([2, 7], 0.5)
