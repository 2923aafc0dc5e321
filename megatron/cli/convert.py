"""`megatron convert`"""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from megatron.config.errors import UserError
from megatron.config.flags.parser import parse_flags
from megatron.config.inference import ConvertConfig
from megatron.config.notices import to_stderr
from megatron.config.printable import printable
from megatron.config.tokenizer import TokenizerConfig

if TYPE_CHECKING:
    from megatron.pretrained.reader import Pretrained


def run(argv: Sequence[str]) -> None:
    config = parse_flags("convert", ConvertConfig, argv)
    from megatron.launch.open_files import raise_soft_limit

    raise_soft_limit()  # Under ZeRO each tensor lies in every rank's file.
    source = _open(config)
    to_stderr(*source.notices)
    with source.checkpoint.kept_open() if source.checkpoint else contextlib.nullcontext():
        if config.save:
            _import(source, config.save)
        elif config.to_hf:
            _export(source, config.to_hf, config)
        elif config.to_peft:
            _export_adapter(source, config.to_peft, config)


def _open(config: ConvertConfig) -> "Pretrained":
    from megatron.pretrained.foreign.model import ForeignModel
    from megatron.pretrained.hf.source import CONFIG, HuggingFaceModel
    from megatron.pretrained.inheritance import open_checkpoint

    if config.load is None:
        source: Pretrained = HuggingFaceModel(str(config.from_hf))
    elif (config.load / CONFIG).exists():
        raise UserError(
            f"--load {config.load} is a Hugging Face folder already. To import it, use --from-hf."
        )
    else:
        source = open_checkpoint(config.load, config.tokenizer, averaged=config.ema)
    if config.tokenizer != TokenizerConfig() and not isinstance(source, ForeignModel):
        raise UserError(f"{source.name} is converted with its own tokenizer. Drop those flags.")
    return source


def _import(source: "Pretrained", folder: Path) -> None:
    from megatron.data.tokenizer import NullTokenizer
    from megatron.pretrained.hf.source import HuggingFaceModel
    from megatron.training.snapshot import Snapshot

    if source.checkpoint:
        raise UserError(f"{source.name} is ours already. To export it, use --to-hf for --save.")
    own = source.tokenizer()
    tokenizer = own or NullTokenizer(source.model.vocab_rows(0))
    what = (
        "its weights alone. Use it with --pretrained-checkpoint, or --load the original to resume"
    )
    if isinstance(source, HuggingFaceModel):
        tokenizer.generation = source.generation
        what = f"a model of the {source.family.name} family. Use it with --pretrained-checkpoint"
        if own is None:
            to_stderr(f"{source.name} has no tokenizer, so its text is ids (NullTokenizer).")
    run = Snapshot.of_import(source, tokenizer).to_json()
    print(f"Wrote {source.save_as_checkpoint(folder, run, tokenizer)}, {what}.")


def _export(source: "Pretrained", folder: Path, config: ConvertConfig) -> None:
    from megatron.pretrained.hf.conventions import Conventional
    from megatron.pretrained.hf.export import choose_family, export

    _refuse_foreign("--to-hf", folder)
    family = choose_family(source, config.family)
    dtype = config.dtype or Conventional(source, family).dtype
    to_stderr(*export(source, family, folder, dtype, overwrite=config.overwrite))
    print(f"Wrote {source.name} to {folder}, as {family.name} in {dtype}.")


def _export_adapter(source: "Pretrained", folder: Path, config: ConvertConfig) -> None:
    from megatron.pretrained.hf.adapter import Adapter

    _refuse_foreign("--to-peft", folder)
    adapter = Adapter(source, config.base_model)
    adapter.write(folder, config.dtype or source.dtype, overwrite=config.overwrite)
    print(printable(f"Wrote {source.name} to {folder}, as an adapter for {adapter.base.name}."))
    to_stderr(*adapter.notices())


def _refuse_foreign(flag: str, folder: Path) -> None:
    from megatron.checkpoint.foreign import format_of, latest_foreign

    if format_of(folder) or latest_foreign(folder):
        raise UserError(f"{flag} {folder} holds Megatron's checkpoints. Name another folder.")
