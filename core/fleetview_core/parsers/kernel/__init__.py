"""Parsers of kernel logs."""
