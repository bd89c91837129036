"""Findings that take many hosts, or a long history, to see."""
