"""What Megatron-LM adds to megatron-core to train a GPT. Here `megatron` is NVIDIA's package.

The model, DDP, schedules, optimizers, learning rates, datasets and checkpoint writers are
megatron-core's own. Transformer Engine and Apex need a GPU, so the layers are its local ones, and
Adam is PyTorch's.
"""
