"""TensorBoard events under Megatron-DeepSpeed's tags, so that old and new runs overlay."""

import math

from megatron.training.job import TrainingJob
from megatron.training.reports.event_file import EventFile
from megatron.training.reports.records import Evaluation, Iteration, Report
from megatron.training.reports.throughput import logged_tflops

_SAMPLES, _TOKENS, _FLOS = " vs samples", " vs tokens", " vs gigaflos (without embeddings)"
_LARGEST_STEP = 2**63 - 1


class TensorBoardEvents(Report):
    """Writes iterations and evaluations as scalars, against steps, samples and tokens."""

    def __init__(self, job: TrainingJob, writer: EventFile) -> None:
        self._job, self._config, self._writer = job, job.config.logging, writer
        self._core_parameters = job.workload().active_parameters - sum(
            math.prod(shape)
            for name, shape in job.layout.shapes.items()
            if name.endswith((".words", ".positions"))
        )
        start = job.resume.counters.iteration
        self._writer.add_scalar("iteration-time/world_size", job.topology.size, start)
        for name, value in job.config.flags():
            self._writer.add_text(name, _verbatim(str(value)), start)
        self._writer.flush()

    def iteration(self, record: Iteration) -> None:
        config = self._config
        if record.number % config.tensorboard_log_interval:
            return
        axes = self._axes(record.number, record.consumed_samples)
        for unit, count in ("samples", axes[_SAMPLES]), ("tokens", axes[_TOKENS]):
            self._writer.add_scalar(f"steps-vs-{unit}/y={unit},x=steps", count, record.number)
            self._writer.add_scalar(f"steps-vs-{unit}/y=steps,x={unit}", record.number, count)
        self._write("lm-loss-training/lm loss", record.stats.loss, axes)
        del axes[_FLOS]
        for name, metric in record.metrics.items():
            self._write(f"{name}/training", metric, axes)
        plain = {
            "learning-rate": (record.learning_rate, not config.no_log_learning_rate_to_tensorboard),
            "loss-scale": (record.loss_scale or 1.0, not config.no_log_loss_scale_to_tensorboard),
            "grad-norm": (record.stats.grad_norm, True),
            "num-zeros": (record.stats.zeros, True),
            "params-norm": (record.weight_norm, True),
            "iteration-time": (record.seconds, config.log_timers_to_tensorboard),
        }
        for name, (value, wanted) in plain.items():
            if wanted and value is not None:
                self._write(f"{name}/{name}", value, axes)
        del axes[_TOKENS]
        if config.log_batch_size_to_tensorboard:
            self._write("batch-size/batch-size", record.batch_size, axes)
        if config.log_timers_to_tensorboard:
            for tag, value in self._speeds(record).items():
                self._writer.add_scalar(tag, value, record.number)
        self._writer.flush()

    def evaluation(self, record: Evaluation) -> None:
        axes = self._axes(record.iteration, record.consumed_samples)
        tag = f"lm-loss-validation/{record.name}/lm loss validation"
        self._write(tag, record.loss, axes)
        for name, metric in record.metrics.items():
            self._write(f"{name}/{record.name}", metric, axes)
        if self._config.log_validation_ppl_to_tensorboard:
            self._write(f"{tag} ppl", record.perplexity, axes)
        self._writer.flush()

    def _speeds(self, record: Iteration) -> dict[str, float]:
        topology, samples = self._job.topology, record.batch_size / record.seconds
        tflops = logged_tflops(self._job, record.tokens_per_second)
        speeds = {"iteration-time/TFLOPs per gpu (estimated)": tflops}
        for unit, rate in ("samples", samples), ("tokens", record.tokens_per_second):
            speeds[f"iteration-time/{unit} per second"] = rate
            speeds[f"iteration-time/{unit} per second per replica"] = rate / topology.dp
        busy, timers = record.busy_seconds, dict(record.timers)
        if not any(map(math.isnan, busy)):
            timers |= {"least-busy-rank": min(busy), "busiest-rank": max(busy)}
            speeds["time/busiest-rank"] = busy.index(max(busy))
        return speeds | {f"time/{name}-time": seconds for name, seconds in timers.items()}

    def _axes(self, iteration: int, samples: int) -> dict[str, int]:
        """Each suffix of a tag, and its x value."""
        tokens = self._job.batch_schedule.consumed_tokens(iteration)
        gigaflos = min(6 * tokens * self._core_parameters // 10**9, _LARGEST_STEP)
        return {"": iteration, _SAMPLES: samples, _TOKENS: tokens, _FLOS: gigaflos}

    def _write(self, tag: str, value: float, axes: dict[str, int]) -> None:
        for suffix, x in axes.items():
            self._writer.add_scalar(tag + suffix, value, x)


def _verbatim(text: str) -> str:
    """TensorBoard renders text as Markdown, except in an indented block."""
    printable = text.encode(errors="backslashreplace").decode()
    return "\n".join(f"    {line}" for line in printable.splitlines())
