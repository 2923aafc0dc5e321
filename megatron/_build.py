"""Finds a copy of this package that has its C++ extension, or says how to make one."""

import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path

_EXTENSION = "megatron._native"
NOT_BUILT = (
    f"the C++ extension is not built for this Python. In {Path(__file__).parents[1]}, run "
    "`pip install .` or `python setup.py build_ext --inplace`."
)


def yield_to_installed_copy() -> None:
    """A checkout's scripts import the checkout, which `pip install` leaves unbuilt."""
    if find_spec(_EXTENSION):
        return
    built = PathFinder.find_spec(_EXTENSION, [str(Path(entry, "megatron")) for entry in sys.path])
    if built and built.origin:
        spec = spec_from_file_location("megatron", Path(built.origin).with_name("__init__.py"))
        assert spec and spec.loader
        del sys.modules[__name__]
        sys.modules["megatron"] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules["megatron"])


def require_extension() -> None:
    from megatron.config.errors import UserError  # not before the copy has been chosen

    if not find_spec(_EXTENSION):
        raise UserError(NOT_BUILT)
