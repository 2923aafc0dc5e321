"""Reads raw corpora: finds the files, cuts them into chunks, and parses those into documents."""
