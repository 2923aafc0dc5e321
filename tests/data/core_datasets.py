"""Prints the samples of megatron-core's own datasets, for the cases in a JSON file.

It runs under megatron-core.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.datasets.utils import get_blend_from_list

TOKENIZER = SimpleNamespace(eod=-2, vocab_size=2**31 - 1, unique_identifiers={})


def datasets(case, cache):
    flags = case["flags"]
    if "data_path" in flags:
        blends = {"blend": get_blend_from_list(flags["data_path"]), "split": flags["split"]}
    else:
        paths = (flags[f"{split}_data_path"] for split in ("train", "valid", "test"))
        blends = {"blend_per_split": [*map(get_blend_from_list, paths)]}
    config = GPTDatasetConfig(
        random_seed=case["seed"],
        sequence_length=case["seq_length"],
        path_to_cache=cache,
        tokenizer=TOKENIZER,
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
        **blends,
    )
    return BlendedMegatronDatasetBuilder(GPTDataset, case["targets"], lambda: True, config).build()


def samples(dataset):
    items = (dataset[number] for number in range(len(dataset)))
    return [[*item["tokens"].tolist(), item["labels"][-1].item()] for item in items]


if __name__ == "__main__":
    path = Path(sys.argv[1])
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    built = (datasets(case, str(path.parent / "cache")) for case in json.loads(path.read_text()))
    print(json.dumps([[each and samples(each) for each in splits] for splits in built]))
