"""Two measures of speed: Megatron's TFLOPs, and the model's share of the GPUs' peak rate."""

import torch

from megatron.config.training import TrainConfig
from megatron.training.job import Job

#: Dense 16-bit TFLOP/s from the data sheets, by a part of the name. The first match counts.
_PEAKS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "V100-SXM2": 125,
    "V100-PCIE": 112,
    "L40S": 362,
}


def megatron_flops_per_sample(config: TrainConfig, vocab_size: int) -> float:
    """The reference's formula, kept for comparison. It counts recomputation and masked scores."""
    model, length = config.model, config.batch.seq_length
    layers, hidden = model.num_layers, model.hidden_size
    padded = model.padded_vocab_size(vocab_size, config.parallel.tensor_model_parallel_size)
    factor = (32 if model.gate else 24) * (4 if config.compute.recompute_blocks else 3)
    extras = 1 + length / (6 * hidden) + padded / (16 * layers * hidden)
    return factor * length * layers * hidden**2 * extras


def peak_flops(job: Job) -> float | None:
    """Of all ranks together. None for an unknown card, float32, or ranks that may share a GPU."""
    device, backend, *_ = job.hardware
    precision, ranks = job.config.precision, job.topology.size
    if device.type != "cuda" or precision.name == "fp32":
        return None
    if backend == "gloo" and ranks > 1:
        return None
    name = torch.cuda.get_device_name(device)
    return next((peak * 1e12 * ranks for card, peak in _PEAKS.items() if card in name), None)
