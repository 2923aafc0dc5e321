"""Two measures of speed: Megatron's TFLOPs, and the model's share of the GPUs' peak rate."""

import torch

from megatron.config.engine import EngineConfig
from megatron.pipeline.layout import PipelineLayout
from megatron.planner.cards import recognize
from megatron.training.job import TrainingJob


def logged_tflops(job: TrainingJob, tokens_per_second: float) -> float:
    """One rank's TFLOP/s, from the rate of the whole job."""
    config = job.engines[0].config
    per_sample = logged_flops_per_sample(config, job.layout, job.tokenizer.vocab_size)
    return tokens_per_second / config.batch.seq_length * per_sample / job.topology.size / 1e12


def logged_flops_per_sample(config: EngineConfig, layout: PipelineLayout, vocab_size: int) -> float:
    """Megatron's formula knows no experts or latent attention, so those count as for MFU."""
    if config.model.experts or config.model.multi_latent_attention:
        return layout.flops_per_token * config.batch.seq_length
    return megatron_flops_per_sample(config, vocab_size)


def megatron_flops_per_sample(config: EngineConfig, vocab_size: int) -> float:
    """Megatron-DeepSpeed's formula, which counts recomputation and masked scores."""
    model, length = config.model, config.batch.seq_length
    layers, hidden = model.num_layers, model.hidden_size
    padded = model.padded_vocab_size(vocab_size, config.parallel.tensor_model_parallel_size)
    factor = (32 if model.gate else 24) * (4 if config.compute.recompute_blocks else 3)
    extras = 1 + length / (6 * hidden) + padded / (16 * layers * hidden)
    return factor * length * layers * hidden**2 * extras


def peak_flops(job: TrainingJob) -> float | None:
    """All ranks' peak rate. None for an unknown card, float32, or ranks that may share a GPU."""
    device, backend, *_ = job.hardware
    precision, ranks = job.config.precision, job.topology.size
    if device.type != "cuda" or precision.name == "fp32":
        return None
    if backend == "gloo" and ranks > 1:
        return None
    card = recognize(torch.cuda.get_device_name(device))
    return card.tflops * 1e12 * ranks if card else None
