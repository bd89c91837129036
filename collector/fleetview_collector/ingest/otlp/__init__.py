"""Decodes OTLP requests."""
