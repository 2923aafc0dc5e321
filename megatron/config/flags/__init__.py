"""The parser of command lines, and the spellings of other tools."""
