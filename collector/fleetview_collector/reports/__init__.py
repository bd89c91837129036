"""Builds, formats and keeps reports."""
