"""Published models, by name. These skip where the Hub cannot be reached."""

import json
import math
import textwrap

import pytest
import torch

from megatron import UserError
from megatron.cli import main
from megatron.pretrained.hf.source import HuggingFaceModel
from tests.hf.models import transformers

pytestmark = pytest.mark.slow

PROMPTS = ["The capital of France is", "import os\n\ndef"]


@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M"]
)
def test_perplexity_and_greedy_text(name, tmp_path, capsys):
    try:
        assert HuggingFaceModel(name).shapes
    except UserError as error:
        if "Hub did not supply" not in str(error):
            raise
        pytest.skip(str(error))
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    text = textwrap.dedent(textwrap.TextWrapper.__doc__)[:500]
    (tmp_path / "text").write_text(text)
    main(["evaluate", "--load", name, "--text-file", f"{tmp_path}/text", "--json"])
    ids = tokenizer(text, return_tensors="pt").input_ids
    with torch.no_grad():
        loss = torch.nn.functional.cross_entropy(model(ids).logits[0, :-1], ids[0, 1:])
    assert json.loads(capsys.readouterr().out)["perplexity"] == pytest.approx(math.exp(loss), 1e-3)

    flags = "--greedy", "--max-new-tokens", "12", "--genfile", f"{tmp_path}/samples"
    main(["generate", "--load", name, "--prompt", *PROMPTS, *flags])
    rows = map(json.loads, (tmp_path / "samples").read_text().splitlines())
    for prompt, row in zip(PROMPTS, rows, strict=True):
        inputs = tokenizer(prompt, return_tensors="pt")
        (expected,) = model.generate(**inputs, do_sample=False, max_new_tokens=12)
        assert prompt + row["text"] == tokenizer.decode(expected, skip_special_tokens=True)
