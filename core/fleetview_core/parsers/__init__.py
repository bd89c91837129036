"""Parsers of the files and text that users bring."""
