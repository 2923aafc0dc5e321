"""Loss and perplexity of a text or a dataset, through a sliding window."""

import math

import numpy as np

from megatron.config.errors import UserError
from megatron.config.evaluation import EvaluateConfig
from megatron.data.corpus import require_tokenizer
from megatron.data.files import read_text
from megatron.data.indexed import IndexedDataset
from megatron.data.tokenizer import Tokenizer
from megatron.inference.scoring import Ids, Scorer, Span, windows


def read_ids(config: EvaluateConfig, tokenizer: Tokenizer) -> Ids:
    """A dataset's documents are taken end to end, as training takes them."""
    ids: Ids
    if config.data_path:
        dataset = IndexedDataset(config.data_path)
        require_tokenizer(dataset, tokenizer)
        ids = dataset.tokens[: config.limit]
    else:
        assert config.text_file
        ids = tokenizer.encode_arrays([read_text(config.text_file)])[0][: config.limit]
    if len(ids) < 2:
        source = config.data_path or config.text_file
        raise UserError(f"{source} has {len(ids)} tokens, so none to predict. Use a longer text.")
    return ids


def measure(
    scorer: Scorer, ids: Ids, length: int, stride: int, vocab_size: int
) -> dict[str, float]:
    def checked(span: Span) -> Span:
        if not 0 <= np.min(span.ids) <= np.max(span.ids) < vocab_size:
            raise UserError(
                f"the data has ids beyond the model's {vocab_size:,}. Preprocess again."
            )
        return span

    scores = scorer.scores(map(checked, windows(ids, length, stride)))
    loss = -math.fsum(score.log_probability for score in scores) / (len(ids) - 1)
    return {"tokens": len(ids) - 1, "loss": loss, "perplexity": math.exp(min(loss, 700))}
