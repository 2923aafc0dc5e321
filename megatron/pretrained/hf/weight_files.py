"""The files in which transformers stores weights: safetensors, or before those torch's pickles."""

from functools import partial
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from megatron.config.errors import UserError
from megatron.config.printable import printable
from megatron.data.files import read_json_object
from megatron.data.hub import locate, refuse_pointer
from megatron.parallel.boxes import Box
from megatron.pretrained.foreign.lazy import Lazy
from megatron.pretrained.foreign.pickles import TorchFile

SINGLE_FILE, INDEX = "model.safetensors", "model.safetensors.index.json"
_PICKLE, _PICKLE_INDEX = "pytorch_model.bin", "pytorch_model.bin.index.json"
#: What to fetch for each format. The Hub's client warns if nothing matches, and config.json does.
_SAFETENSORS = "model*.safetensors", INDEX, "config.json"
_PICKLES = _PICKLE, "pytorch_model-*.bin", _PICKLE_INDEX, "config.json"


def stored_tensors(name: str) -> dict[str, Lazy]:
    """A model's tensors, unread. Pickles are fetched and opened only if it has no safetensors."""
    folder = locate(name, _SAFETENSORS, _is_whole)
    if paths := _paths(folder, SINGLE_FILE, INDEX):
        read = _safetensors
    else:
        paths, read = _paths(locate(name, _PICKLES, _is_whole), _PICKLE, _PICKLE_INDEX), _pickled
    if not paths:
        raise UserError(
            f"{name} has no weights: neither {SINGLE_FILE} nor {_PICKLE}, nor an index of their "
            "shards. Give the folder that `save_pretrained` wrote."
        )
    for path in paths:
        if not path.is_file():
            raise UserError(f"{printable(str(path))} is missing. Download it again.")
        refuse_pointer(path)
    return {key: tensor for path in paths for key, tensor in read(path).items()}


def _paths(folder: Path, single: str, index: str) -> list[Path]:
    """The one file of a format, or the shards that its index lists."""
    if (folder / single).exists():
        return [folder / single]
    if not (folder / index).exists():
        return []
    match read_json_object(folder / index):
        case {"weight_map": dict(homes)} if homes and all(type(n) is str for n in homes.values()):
            return [folder / Path(name).name for name in sorted(set(homes.values()))]
    raise UserError(f"{folder / index} has no weight_map from tensors to files. Download it again.")


def _is_whole(folder: Path) -> bool:
    paths = _paths(folder, SINGLE_FILE, INDEX) or _paths(folder, _PICKLE, _PICKLE_INDEX)
    return bool(paths) and all(path.exists() for path in paths)


def _safetensors(path: Path) -> dict[str, Lazy]:
    with _opened(path) as file:
        shapes = {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
    return {key: Lazy(shape, partial(_mapped, path, key)) for key, shape in shapes.items()}


def _mapped(path: Path, key: str, box: Box) -> Tensor:
    """Only what is used of the result is read, and it is held no longer than the result is."""
    with _opened(path) as file:
        tensor: Tensor = file.get_tensor(key)
    return tensor[box.within(Box.whole(tuple(tensor.shape)))]


def _opened(path: Path) -> safe_open:
    try:
        return safe_open(path, "pt")
    except SafetensorError as error:
        raise UserError(f"{path} is damaged ({error}). Download it again.") from None


def _pickled(path: Path) -> dict[str, Lazy]:
    file = TorchFile(path)
    entries = file.content.items() if isinstance(file.content, dict) else [(None, None)]
    if not all(isinstance(key, str) and isinstance(each, Tensor) for key, each in entries):
        raise UserError(
            f"{path} holds more than tensors by name. Nothing in it was run. Give the folder that "
            "`save_pretrained` wrote."
        )
    return {key: file.stored(tensor) for key, tensor in file.content.items()}
