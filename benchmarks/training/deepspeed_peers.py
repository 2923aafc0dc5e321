"""DeepSpeed's ZeRO-1 and PipelineModule, on two Gloo ranks."""

import itertools

import deepspeed
import torch.nn.functional as F
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from torch import nn

from benchmarks.training.one_process import Step
from benchmarks.training.plain_gpt import CLIP, Block, Embedding, Gpt, adamw, batches, cross_entropy
from benchmarks.training.scenarios import Scenario


def zero1(scenario: Scenario) -> Step:
    deepspeed.init_distributed("gloo")
    engine = _engine(scenario, Gpt(scenario), zero_optimization={"stage": 1})
    data = batches(scenario, engine.global_rank, 2)

    def step() -> float:
        for micro_batch in next(data):
            loss = engine(*micro_batch)
            engine.backward(loss)
            engine.step()
        return loss.item()

    return step


class _BalancedPipeline(PipelineModule):
    def _count_layer_params(self) -> list[int]:
        """Costs in halves of a block, so that the stages are those of our `flops` partition."""
        return [0, *[2] * (len(self._layer_specs) - 3), 0, 4]


def pipeline(scenario: Scenario) -> Step:
    deepspeed.init_distributed("gloo")
    tied = {"tied_weight_attr": "words.weight"}
    layers = [
        TiedLayerSpec("words", Embedding, scenario, **tied),
        *(LayerSpec(Block, scenario) for _ in range(scenario.layers)),
        LayerSpec(nn.LayerNorm, scenario.hidden),
        TiedLayerSpec(
            "words",
            Embedding,
            scenario,
            forward_fn=lambda m, x: F.linear(x, m.words.weight),
            **tied,
        ),
    ]
    engine = _engine(scenario, _BalancedPipeline(layers, num_stages=2, loss_fn=cross_entropy))
    data = itertools.chain.from_iterable(batches(scenario))
    return lambda: engine.train_batch(data).item()


def _engine(scenario: Scenario, model: nn.Module, **settings: object) -> deepspeed.DeepSpeedEngine:
    config = {
        "train_batch_size": scenario.batch,
        "train_micro_batch_size_per_gpu": scenario.micro_batch,
        "gradient_clipping": CLIP,
        "steps_per_print": 10**9,
        **settings,
    }
    return deepspeed.initialize(model=model, optimizer=adamw(model.parameters()), config=config)[0]
