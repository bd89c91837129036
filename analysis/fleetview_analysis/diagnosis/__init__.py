"""Turns one host's faults into incidents."""
