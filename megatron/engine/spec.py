"""All that an engine is made from, which a rank works out before it meets the others."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from megatron.checkpoint.load import Checkpoint
from megatron.config.engine import EngineConfig
from megatron.config.errors import UserError
from megatron.config.model import ModelConfig
from megatron.config.own_code import OwnCodeConfig, load_object
from megatron.model.batch import MicroBatch
from megatron.model.gpt import gpt
from megatron.model.sketch import own_layers
from megatron.model.spec import Customize, PipeModel
from megatron.optim.loss_scale import LossScale
from megatron.pipeline.layout import PipelineLayout
from megatron.pretrained.reader import Pretrained


@dataclass(frozen=True)
class EngineSpec:
    """One model of a job: its settings, its layout, and where its first weights come from."""

    config: EngineConfig
    layout: PipelineLayout
    vocab_size: int
    #: None draws the weights from the seed.
    source: Checkpoint | Pretrained | None = None
    #: The number of updates behind the optimizer's state in `source`. None leaves that unread.
    updates: int | None = None
    loss_scale: LossScale | None = None
    #: A second trained model's tensors are stored beside the first's, under PREFIX/NAME.
    prefix: str = ""
    #: What keeps this rank from training with CUDA graphs, if anything does.
    graph_obstacle: str | None = "it is not the job's main model"
    #: Adds to a made-up batch whatever else the last layer reads, for the check of the kernels.
    trial_batch: Callable[[MicroBatch], MicroBatch] | None = None

    @cached_property
    def can_compact(self) -> bool:
        """Whether a micro-batch's `compaction` leaves this model's maths as they are.

        A user's layer may mix positions, and two of the balancing losses count by the sample. FP8
        would round the sum of the copies' gradients, which depends on the size of a micro-batch.
        """
        model = self.config.model
        balances_samples = model.experts and model.balancing.keys() - {"global_aux_loss"}
        return self.layout.is_built_in and not (balances_samples or self.config.fp8.fp8_format)


def chosen_customize(config: OwnCodeConfig, given: Customize | None = None) -> Customize | None:
    """The function that --customize names, or that a script has passed."""
    if config.customize is None:
        return given
    if given:
        raise UserError("both --customize and the argument `customize` are given. Keep one.")
    found = load_object("--customize", config.customize)
    if isinstance(found, type) or not callable(found):
        raise UserError(f"--customize {config.customize} is no function of a PipeModel. Name one.")
    return found


def customized_gpt(
    config: ModelConfig, vocab_size: int, customize: Customize | None
) -> tuple[PipeModel, list[str]]:
    """The model, and the names of the layers in which it departs from the GPT of the flags."""
    plain = gpt(config, vocab_size)
    model = customize(plain) if customize else plain
    if not isinstance(model, PipeModel) or len(model.layers) < 2:
        raise UserError("`customize` must return a PipeModel of at least two layers.")
    return model, own_layers(model, plain, config)


def require_gpt_head(model: PipeModel, own: list[str]) -> None:
    """Refuses a user's last layer where logits are needed, since it gives only a loss."""
    if (last := model.layers[-1].name) in own:
        raise UserError(
            f"the last layer, {last}, is your own and gives only a loss, but this command needs "
            "the logits of GPT's head. Keep that head, or use `megatron pretrain --eval-only`."
        )
