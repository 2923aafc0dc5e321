"""Refuses a copy of this package that lacks its C++ extension, and says how to build it."""

from importlib.machinery import PathFinder
from pathlib import Path

from megatron.config.errors import UserError

_PACKAGE = Path(__file__).parent
_HOW = (
    f"In {_PACKAGE.parent}, run `pip install --editable .` or, with pybind11 installed, "
    "`python setup.py build_ext --inplace`."
)
NOT_BUILT = f"the C++ extension is not built for this Python. {_HOW}"
OUTDATED = f"the C++ extension was built from another version of the code. {_HOW}"


def require_extension() -> None:
    """Look in this copy alone: an editable install of another would lend it its own extension."""
    if not PathFinder.find_spec("megatron._native", [str(_PACKAGE)]):
        raise UserError(NOT_BUILT)
