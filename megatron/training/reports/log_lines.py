"""Megatron-DeepSpeed's log lines, field for field, so that users' parsers keep working."""

import math
import statistics

from megatron.training.job import TrainingJob
from megatron.training.reports.records import Evaluation, Iteration, Report
from megatron.training.reports.throughput import logged_tflops, peak_flops


class LogLines(Report):
    """Prints a line every --log-interval iterations, and one for each evaluation."""

    def __init__(self, job: TrainingJob) -> None:
        self._job, self._interval = job, job.config.logging.log_interval
        self._peak_flops = peak_flops(job)
        self._since_last_line: list[Iteration] = []

    def iteration(self, record: Iteration) -> None:
        self._since_last_line.append(record)
        # Pretraining keeps to Megatron's lines. A fine-tuning may be shorter than one interval.
        is_last = record.number == self._job.batch_schedule.last_iteration
        if record.number % self._interval == 0 or (
            is_last and self._job.config.command != "pretrain"
        ):
            fields = self._fields(self._since_last_line)
            print("".join(f" {field} |" for field in fields if field), flush=True)
            self._since_last_line = []

    def evaluation(self, record: Evaluation) -> None:
        loss_name = self._job.recipe.loss_name
        values = {f"{loss_name} value": f"{record.loss:.6E}"}
        if loss_name == "lm loss":
            values["lm loss PPL"] = f"{record.perplexity:.6E}"
        values |= {name: _shown(value) for name, value in record.metrics.items()}
        line = f"{record.name} loss at {record.when} | "
        line += "".join(f"{name}: {value} | " for name, value in values.items())
        rule = "-" * (len(line) + 1)
        print(f"{rule}\n{line}\n{rule}", flush=True)

    def _fields(self, records: list[Iteration]) -> list[str | None]:
        job, last = self._job, records[-1]
        applied = [each.stats.loss for each in records if not each.stats.overflowed]
        loss = statistics.fmean(applied) if applied else last.stats.loss
        nans = sum(not math.isfinite(each.stats.loss) for each in records)
        seconds = sum(each.seconds for each in records)
        samples_per_second = sum(each.batch_size for each in records) / seconds
        tokens_per_second = sum(each.tokens for each in records) / seconds
        model_flops = tokens_per_second * job.layout.flops_per_token
        return [
            f"iteration {last.number:8d}/{job.batch_schedule.last_iteration:8d}",
            f"consumed samples: {last.consumed_samples:12d}",
            f"consumed tokens: {job.batch_schedule.consumed_tokens(last.number):12d}",
            f"elapsed time per iteration (s): {seconds / len(records):.2f}",
            f"learning rate: {last.learning_rate:.3E}",
            _optional("decoupled learning rate: {:.3E}", last.decoupled_learning_rate),
            f"global batch size: {last.batch_size:5d}",
            f"{job.recipe.loss_name}: {loss:.6E}",
            _optional("loss scale: {:.1f}", last.loss_scale),
            f"grad norm: {last.stats.grad_norm:.3f}",
            _optional("num zeros: {:.1f}", last.stats.zeros),
            _optional("params norm: {:.3f}", last.weight_norm),
            f"number of skipped iterations: {len(records) - len(applied):3d}",
            f"number of nan iterations: {nans:3d}",
            f"samples per second: {samples_per_second:.3f}",
            f"TFLOPs: {logged_tflops(job, tokens_per_second):.2f}",
            _optional("MFU: {:.1%}", self._peak_flops and model_flops / self._peak_flops),
            *(f"{name}: {_shown(_mean(name, records))}" for name in last.metrics),
        ]


def _mean(metric: str, records: list[Iteration]) -> float:
    return statistics.fmean(each.metrics[metric] for each in records if metric in each.metrics)


def _shown(metric: float) -> str:
    return f"{metric:.4E}" if 0 < abs(metric) < 1e-3 else f"{metric:.4f}"


def _optional(template: str, value: float | None) -> str | None:
    return None if value is None else template.format(value)
