"""Reads the checkpoints of Megatron-LM, Megatron-Core and Megatron-DeepSpeed, as data alone."""
