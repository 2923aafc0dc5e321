"""Which data to train and evaluate on."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from megatron.config import blends
from megatron.config.blends import SPLITS, Ingredient, Split
from megatron.config.errors import UserError
from megatron.config.fields import Config, flag, flag_name

DataloaderType = Literal["single", "cyclic"]
SampleOrder = Literal["bigscience", "legacy", "core-0.10", "core"]

_FORMS = ("data_path", "weighted_split_paths", "weighted_split_paths_path")
_PER_SPLIT = tuple(f"{split}_{form}" for split in SPLITS for form in _FORMS)


@dataclass(frozen=True, kw_only=True)
class DataConfig(Config):
    """Data."""

    data_path: tuple[str, ...] = flag(
        "Prefix of .bin and .idx files, or a blend: WEIGHT PREFIX WEIGHT PREFIX ...",
        (),
        metavar="PREFIX",
    )
    split: str = flag("Train, validation and test shares of --data-path.", "969,30,1")
    train_data_path: tuple[str, ...] = flag(
        "Training data, written like --data-path and used whole.", (), metavar="PREFIX"
    )
    valid_data_path: tuple[str, ...] = flag("Validation prefix or blend.", (), metavar="PREFIX")
    test_data_path: tuple[str, ...] = flag("Test prefix or blend.", (), metavar="PREFIX")
    train_weighted_split_paths: tuple[str, ...] = flag(
        'The blend to train on: "NAME: WEIGHT START:END PREFIX, ..."', (), metavar="GROUP"
    )
    valid_weighted_split_paths: tuple[str, ...] = flag(
        'Blends to validate on, each logged by name: "NAME: WEIGHT START:END PREFIX, ..."',
        (),
        metavar="GROUP",
    )
    test_weighted_split_paths: tuple[str, ...] = flag(
        'Blends to test on, each logged by name: "NAME: WEIGHT START:END PREFIX, ..."',
        (),
        metavar="GROUP",
    )
    train_weighted_split_paths_path: Path | None = flag("File with the training blend.", None)
    valid_weighted_split_paths_path: Path | None = flag("File with the validation blends.", None)
    test_weighted_split_paths_path: Path | None = flag("File with the test blends.", None)
    data_cache_path: Path | None = flag(
        "Folder for sample indexes. Unset: ~/.cache/megatron/indexes.", None
    )
    mock_data: bool = flag("Use synthetic tokens instead of files.", False)
    sample_order: SampleOrder | None = flag(
        "Whose sample order to follow: BigScience's, deepspeedai's and early Megatron-LM's "
        "(legacy), megatron-core's up to 0.10, or its present one. Unset: a resumed run's, or else "
        "bigscience.",
        None,
    )
    dataloader_type: DataloaderType = flag(
        "How ranks read the samples. cyclic shuffles again on each, so it depends on the layout.",
        "single",
    )
    eod_mask_loss: bool = flag("Put no loss where the input token ends a document.", False)
    reset_position_ids: bool = flag("Count positions from 0 in each document.", False)
    reset_attention_mask: bool = flag("Let no token attend to an earlier document.", False)

    def check(self) -> None:
        blends.parse_split(self.split)
        for name in _PER_SPLIT:
            self.at_most_one("data_path", name)
            self.at_most_one("split", name)
        for split in SPLITS:
            self.at_most_one(*(f"{split}_{form}" for form in _FORMS))

    def groups(self, split: Split) -> dict[str, list[Ingredient]]:
        """A split's blends, by name. Training has at most one."""
        if self.data_path:
            share = blends.SplitShare(blends.parse_split(self.split), split)
            return {split: blends.parse_prefixes("--data-path", self.data_path, share)}
        if words := getattr(self, f"{split}_data_path"):
            return {split: blends.parse_prefixes(f"--{split}-data-path", words, blends.Interval())}
        name = f"{split}_weighted_split_paths"
        if path := getattr(self, f"{name}_path"):
            groups = blends.read_groups(flag_name(f"{name}_path"), path)
        else:
            groups = blends.parse_groups(flag_name(name), getattr(self, name))
        if split == "train" and len(groups) > 1:
            raise UserError(f"training takes one group, but has {', '.join(groups)}. Join them.")
        return groups

    def given_paths(self) -> list[str]:
        """The flags that name data and are set."""
        return self.set_flags("data_path", *_PER_SPLIT)

    def unused_flags(self) -> list[str]:
        """The flags that are set but have no effect."""
        if not self.mock_data:
            return []
        return self.given_paths() + self.set_flags("data_cache_path", "sample_order")
