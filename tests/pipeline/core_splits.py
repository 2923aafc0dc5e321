"""Prints, under megatron-core, each small pipeline that it accepts and the blocks of its stages."""

import contextlib
import itertools
import json

if __name__ == "__main__":
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.transformer_block import get_num_layers_to_build
    from megatron.core.transformer.transformer_layer import get_transformer_layer_offset

    sizes, switch, found = (None, 1, 2, 6), (False, True), []
    cases = itertools.product(range(1, 25), (2, 3, 4), (1, 2, 3), sizes, sizes, switch, switch)
    for case in cases:
        layers, ranks, chunks, first, last, embedding, loss = case
        with contextlib.suppress(ValueError, AssertionError, ZeroDivisionError):
            config = TransformerConfig(
                num_layers=layers,
                hidden_size=8,
                num_attention_heads=2,
                pipeline_dtype="float32",
                pipeline_model_parallel_size=ranks,
                virtual_pipeline_model_parallel_size=chunks if chunks > 1 else None,
                num_layers_in_first_pipeline_stage=first,
                num_layers_in_last_pipeline_stage=last,
                account_for_embedding_in_pipeline_split=embedding,
                account_for_loss_in_pipeline_split=loss,
            )
            stages = []
            for chunk, rank in itertools.product(range(chunks), range(ranks)):
                place = config, chunk if chunks > 1 else None, rank
                offset, size = get_transformer_layer_offset(*place), get_num_layers_to_build(*place)
                stages.append((rank, chunk, offset, size))
            found.append((case, stages))
    print(json.dumps(found))
