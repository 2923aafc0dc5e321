"""megatron-core's GPT dataset, read in Megatron-LM's order of ranks and micro-batches."""

import itertools
from types import SimpleNamespace

from megatron.core import parallel_state
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.datasets.utils import get_blend_from_list
from torch.utils.data import default_collate


def training_set(args):
    size = args.vocab_size
    config = GPTDatasetConfig(
        random_seed=args.seed,
        sequence_length=args.seq_length,
        blend=get_blend_from_list(args.data_path),
        split=args.split,
        path_to_cache=args.data_cache_path,
        tokenizer=SimpleNamespace(vocab_size=size, eod=size - 1, unique_identifiers={}),
        reset_position_ids=args.reset_position_ids,
        reset_attention_mask=args.reset_attention_mask,
        eod_mask_loss=args.eod_mask_loss,
    )
    evaluations = args.train_iters // args.eval_interval + 1
    iterations = args.train_iters, evaluations * args.eval_iters, args.eval_iters
    sizes = [each * args.global_batch_size for each in iterations]
    return BlendedMegatronDatasetBuilder(GPTDataset, sizes, lambda: True, config).build()[0]


def micro_batches(args, dataset):
    size, replica = args.micro_batch_size, parallel_state.get_data_parallel_rank()
    for start in itertools.count(replica * size, args.data_parallel_size * size):
        yield default_collate([dataset[number] for number in range(start, start + size)])
