"""Runs an operator's SQL in a confined process."""
