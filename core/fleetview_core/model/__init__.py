"""The types that describe what was observed on a host."""
