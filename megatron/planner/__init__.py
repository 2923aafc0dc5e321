"""The memory and speed of a run, worked out without running it, and the search for a layout."""
