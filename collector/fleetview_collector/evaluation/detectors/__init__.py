"""Analyses that run periodically over many hosts."""
