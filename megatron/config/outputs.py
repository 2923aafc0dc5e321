"""What the commands with an output share."""

from pathlib import Path

from megatron.config.errors import UserError

OVERWRITE = "Replace an existing output that differs from the new one."


def require_image(output: Path | None) -> None:
    if output and output.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"--output {output} must end in .png, .svg or .pdf.")
