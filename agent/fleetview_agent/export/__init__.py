"""Encodes facts as OTLP, spools them and sends them."""
