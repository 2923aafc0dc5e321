"""Pretrain GPT models with tensor, pipeline and data parallelism: one run, any layout."""

__version__ = "0.1.0"
