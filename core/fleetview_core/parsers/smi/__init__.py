"""Parsers of nvidia-smi's output."""
