"""What a run stores beside its tensors, so that another job can start where it stops."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Self

from megatron.config.fields import Config
from megatron.config.training import TrainConfig
from megatron.data.files import JSON
from megatron.data.hub import is_local
from megatron.data.tokenizer import Tokenizer
from megatron.optim.learning_rate import LearningRateSchedule
from megatron.optim.loss_scale import LossScale
from megatron.pretrained.reader import Pretrained
from megatron.training.batch_schedule import BatchSchedule
from megatron.training.identity import as_json
from megatron.training.rollbacks import rollbacks_from_json, rollbacks_to_json


@dataclass
class Counters:
    """How far a run has come."""

    iteration: int = 0
    #: Samples that led to an update, each at its span's pace. The learning rate follows these.
    applied_samples: float = 0
    #: Samples read from each validation group.
    validated_samples: int = 0
    #: Whether the validation after `iteration` has failed, and is left to the next job.
    owes_validation: bool = False
    #: Updates since the optimizer's moments were zero.
    updates: int = 0
    overflows_in_a_row: int = 0
    #: The iteration after which the learning rate last started again.
    schedule_start: int = 0
    #: Under --max-rollbacks: the earliest iteration to go back to, and what a spike is judged by.
    watched_since: int | None = None
    recent_losses: list[float] = field(default_factory=list)
    non_finite_in_a_row: int = 0


@dataclass(frozen=True)
class Snapshot:
    """All of a run but its tensors: the `run` entry of a checkpoint's manifest."""

    flags: dict[str, JSON]
    architecture: dict[str, JSON]
    tokenizer: dict[str, JSON]
    counters: Counters
    batch_schedule: BatchSchedule
    data: JSON
    learning_rate: LearningRateSchedule
    #: None unless the loss scale is dynamic.
    loss_scale: LossScale | None
    #: The run's `Identity` as JSON. An import has none, nor has format 1.
    identity: JSON = None
    #: The fingerprint of the checkpoint that the command's --load gave, if that is not --save.
    loaded: str | None = None
    #: The layers in which the model departs from the GPT of its flags.
    own_layers: list[str] = field(default_factory=list)
    #: The iteration of Megatron's or DeepSpeed's latest checkpoint in the same folder.
    beside: int | None = None
    #: The Hugging Face family that the model descends from.
    model_type: str | None = None

    @classmethod
    def of_import(cls, source: Pretrained, tokenizer: Tokenizer) -> Self:
        """The snapshot of an imported model, as of a run that has yet to start."""
        flags = stored_flags(source.model) | {"imported_dtype": source.dtype}
        name = source.name
        flags["imported_from"] = str(Path(name).resolve()) if is_local(name) else name
        model = flags, source.model.architecture(), tokenizer.description()
        new = cls(*model, Counters(), BatchSchedule(), None, LearningRateSchedule(0, 0), None)
        return replace(new, model_type=source.model_type)

    def to_json(self) -> JSON:
        stored = asdict(self)
        del stored["batch_schedule"]
        rollbacks = rollbacks_to_json(self.batch_schedule.rollbacks)
        return stored | {"itinerary": self.batch_schedule.to_json(), "rollbacks": rollbacks}

    @classmethod
    def from_json(cls, stored: JSON) -> Self:
        counters = Counters(**stored["counters"])
        # In earlier releases a run had one length, which its spans do not state.
        spans = [{"seq_length": stored["flags"]["seq_length"]} | s for s in stored["itinerary"]]
        schedule = BatchSchedule.from_json(spans, counters.iteration)
        return cls(
            stored["flags"],
            stored["architecture"],
            stored["tokenizer"],
            counters,
            replace(schedule, rollbacks=rollbacks_from_json(stored.get("rollbacks", []))),
            stored["data"],
            LearningRateSchedule(**stored["learning_rate"]),
            stored["loss_scale"] and LossScale(**stored["loss_scale"]),
            stored.get("identity"),
            stored.get("loaded"),
            stored.get("own_layers", []),
            stored.get("beside"),
            stored.get("model_type"),
        )


def run_flags(config: TrainConfig) -> dict[str, JSON]:
    return stored_flags(config) | {"command": config.command}


def stored_flags(section: Config) -> dict[str, JSON]:
    return as_json(dict(section.flags()))
