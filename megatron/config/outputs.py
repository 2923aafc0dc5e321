"""The help of --overwrite, which every command with an output shares."""

OVERWRITE = "Replace an existing output that differs from the new one."
