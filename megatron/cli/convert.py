"""`megatron convert`"""

import sys
from collections.abc import Sequence
from pathlib import Path

from megatron.config.errors import UserError
from megatron.config.flags.parser import parse_flags
from megatron.config.inference import ConvertConfig
from megatron.config.printable import printable


def run(argv: Sequence[str]) -> None:
    config = parse_flags("convert", ConvertConfig, argv)
    if config.from_hf is not None and config.save:
        _import(config.from_hf, config.save)
    elif config.to_hf and config.load:
        _export(config.load, config.to_hf, config)


def _import(name: str, folder: Path) -> None:
    from megatron.data.tokenizer import NullTokenizer
    from megatron.pretrained.hf.source import HuggingFaceModel
    from megatron.training.snapshot import Snapshot

    source = HuggingFaceModel(name)
    if (tokenizer := source.tokenizer()) is None:
        tokenizer = NullTokenizer(source.model.vocab_rows(0))
        tokenizer.generation = source.generation
        print(f"{name} has no tokenizer, so its text is ids (NullTokenizer).", file=sys.stderr)
    run = Snapshot.of_import(source, tokenizer).to_json()
    path = source.save_as_checkpoint(folder, run, tokenizer)
    print(f"Wrote {path}, a {source.family.name} model. Use it with --pretrained-checkpoint.")


def _export(load: Path, folder: Path, config: ConvertConfig) -> None:
    from megatron.pretrained.hf.export import choose_family, export
    from megatron.pretrained.reader import OwnCheckpoint

    if (load / "config.json").exists():
        raise UserError(
            f"--load {load} is a Hugging Face folder already. To import it, use --from-hf."
        )
    source = OwnCheckpoint(load, averaged=config.ema)
    for notice in source.notices:
        print(printable(notice), file=sys.stderr)
    family, dtype = choose_family(source, config.family), config.dtype or source.dtype
    export(source, family, folder, dtype, overwrite=config.overwrite)
    print(f"Wrote {source.name} to {folder}, as {family.name} in {dtype}.")
