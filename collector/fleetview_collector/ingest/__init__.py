"""Decodes what hosts send, and commits it."""
