"""The zero-shot tasks of Megatron's papers, with the figures that its tasks/main.py gives."""
