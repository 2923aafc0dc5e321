"""Each family's logits, gradients and greedy text are transformers', on any layout."""

import functools

import pytest
import torch
import torch.nn.functional as F

from megatron.config.flags.command_line import read_request
from megatron.config.inference import SamplingConfig
from megatron.engine.engine import Engine
from megatron.inference.generation import Generator, Prompt
from megatron.parallel.boxes import Box
from megatron.pretrained.hf.source import HuggingFaceModel
from megatron.pretrained.inheritance import inherit
from megatron.training.job import prepare
from tests.harness import NO_DROPOUT, command, joined, layout, on_ranks, record
from tests.hf.models import DENSE, FAMILIES, MIXTURES, random_model, saved
from tests.hf.test_families import assert_logits_are, logits_of

#: Of these, one stays within the original length of 8, two cross it and one starts beyond.
PROMPTS = [Prompt([5], 0, 6), Prompt([7, 8, 9], 1, 12), Prompt([*range(8)], 2, 3)]
PROMPTS += [Prompt([*range(20, 31)], 3, 5)]
RUN = f"--train-iters 1 --clip-grad 0 {NO_DROPOUT}"
EP2 = "--expert-model-parallel-size 2"
MIXTURE_LAYOUTS = {
    "TP2": layout(2),
    "EP2": f"{layout(dp=2)} {EP2}",
    "TP2 x EP2": f"{layout(2, 1, 2)} {EP2} --zero-stage 3",
}
CASES = [
    pytest.param(FAMILIES, layout(), id="one process"),
    pytest.param(DENSE, layout(2, 2), id="TP2 x PP2"),
    *(pytest.param(MIXTURES, v, id=k, marks=pytest.mark.slow) for k, v in MIXTURE_LAYOUTS.items()),
]


def _every_family(_, world, folders, flags):
    """One launch serves them all, since starting the ranks takes most of the time."""
    results = {}
    for name, folder in folders.items():
        words = command(RUN, flags, f"--pretrained-checkpoint {folder}")
        job = prepare(read_request(words, {}, inherit))
        job.open_data()
        engine = Engine(job.engines[0], world)
        texts = Generator(engine, SamplingConfig(greedy=True), 1, ()).complete(PROMPTS)
        samples = job.corpus.train.read(torch.arange(8).numpy())
        results[name] = record(job, world), samples, logits_of(engine), [t.ids for t in texts]
    return results


def results(names, flags):
    folders = {name: saved(name) for name in names}
    return on_ranks(functools.partial(_every_family, folders=folders, flags=flags), RUN, flags)


def greedy(model, prompt):
    """Without a cache, and alone in its batch."""
    ids = torch.tensor([prompt.ids])
    for _ in range(prompt.most_new_tokens):
        ids = torch.cat([ids, model(ids, use_cache=False).logits[:, -1:].argmax(-1)], 1)
    return ids[0, len(prompt.ids) :].tolist()


@pytest.mark.parametrize(("names", "flags"), CASES)
def test_every_family(names, flags, subtests, tmp_path):
    found = results(names, flags)
    for name in names:
        with subtests.test(name):
            of_ranks = [each[name] for each in found]
            run, (_, samples, logits, texts) = joined([each[0] for each in of_ranks]), of_ranks[-1]
            model = random_model(name)
            assert_logits_are(model, torch.tensor(logits[0]))
            with torch.no_grad():
                assert texts == [greedy(model, prompt) for prompt in PROMPTS]

            text = torch.tensor(samples)
            F.cross_entropy(model(text[:, :-1]).logits.mT, text[:, 1:]).backward()
            for weight in model.parameters():
                weight.data = weight.grad
            model.save_pretrained(tmp_path / name)  # In memory its names and forms differ.
            source = HuggingFaceModel(str(tmp_path / name))
            expected = {n: source.read(n, Box.whole(shape)) for n, shape in source.shapes.items()}
            torch.testing.assert_close(run.first_gradients, expected, rtol=1e-4, atol=2e-6)
