"""Scrapes dcgm-exporters."""
