"""Published models, by name. These skip where the Hub cannot be reached."""

import gc
import json
import math
import os
import textwrap

import pytest
import torch

from megatron import UserError
from megatron.cli import main
from megatron.pretrained.hf.source import HuggingFaceModel
from tests.hf.models import EAGER, transformers

pytestmark = pytest.mark.slow

PROMPTS = ["The capital of France is", "import os\n\ndef"]
TEXT = textwrap.dedent(textwrap.TextWrapper.__doc__)[:500]
MODELS = ["openai-community/gpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M"]
#: Larger models take minutes each, so they run only when this variable names them.
MODELS = os.environ.get("TEST_MODELS", "").split() or MODELS


def in_transformers(name):
    """The perplexity, whether the prompts are a chat's turns, and their greedy answers."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **EAGER)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(TEXT, return_tensors="pt").input_ids
    with torch.no_grad():
        loss = torch.nn.functional.cross_entropy(model(ids).logits[0, :-1], ids[0, 1:])
    answers, chats = [], bool(tokenizer.chat_template)
    for prompt in PROMPTS:
        inputs = tokenizer(prompt, return_tensors="pt")
        if chats:
            turns = [{"role": "user", "content": prompt}]
            inputs = tokenizer.apply_chat_template(
                turns, add_generation_prompt=True, return_tensors="pt"
            )
        (text,) = model.generate(**inputs, do_sample=False, max_new_tokens=12)
        answers.append(tokenizer.decode(text[inputs.input_ids.numel() :], skip_special_tokens=True))
    return math.exp(loss), chats, answers


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("name", MODELS)
def test_perplexity_and_greedy_text(name, tmp_path, capsys):
    try:
        assert HuggingFaceModel(name).shapes
    except UserError as error:
        if "Hub did not supply" not in str(error):
            raise
        pytest.skip(str(error))
    perplexity, chats, answers = in_transformers(name)

    (tmp_path / "text").write_text(TEXT)
    main(["evaluate", "--load", name, "--text-file", f"{tmp_path}/text", "--json"])
    ours = json.loads(capsys.readouterr().out)["perplexity"]
    assert ours == pytest.approx(perplexity, 1e-3)

    gc.collect()
    flags = "--greedy", "--max-new-tokens", "12", "--genfile", f"{tmp_path}/samples"
    main(["generate", "--load", name, "--prompt", *PROMPTS, *flags, *["--chat"] * chats])
    rows = map(json.loads, (tmp_path / "samples").read_text().splitlines())
    assert [row["text"] for row in rows] == answers
    print(f"Perplexity {ours} here, and {perplexity} in transformers. Answers: {answers}")
