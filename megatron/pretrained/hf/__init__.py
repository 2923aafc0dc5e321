"""Hugging Face models, in and out. It needs no transformers."""
