"""What every command with an output shares: `overwrite: bool = flag(OVERWRITE, False)`."""

OVERWRITE = "Replace an existing output that differs from the new one."
