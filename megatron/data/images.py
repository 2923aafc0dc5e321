"""Images, which matplotlib draws. It is an optional library."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron.config.errors import UserError

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def new_figure(width: float, height: float, **options: Any) -> "Figure":
    """An empty figure, of a size in inches."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise UserError("images need matplotlib: pip install 'megatron3d[plots]'.") from None
    return Figure((width, height), **options)


def save_figure(figure: "Figure", path: Path) -> None:
    """Writes no date and no random ids, so that the same picture is the same file."""
    from matplotlib import rc_context

    date = {".svg": "Date", ".pdf": "CreationDate"}.get(path.suffix.lower())
    with rc_context({"svg.hashsalt": "megatron"}):
        figure.savefig(path, dpi=110, metadata={date: None} if date else None)
