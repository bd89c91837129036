"""Observes one host and sends what it saw. It never judges. Internal."""
