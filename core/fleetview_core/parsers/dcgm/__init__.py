"""Parsers of dcgm-exporter's metrics."""
