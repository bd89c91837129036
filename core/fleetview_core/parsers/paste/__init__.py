"""Parsers of text pasted into `doctor`."""
