"""Corpora, tokenizers and the order of samples."""
