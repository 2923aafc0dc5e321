"""The host's time to issue a GPU's work, measured on the null GPU of tests/null_gpu."""
