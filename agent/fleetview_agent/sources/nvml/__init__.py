"""Readings from NVML."""
