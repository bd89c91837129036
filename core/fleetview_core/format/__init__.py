"""Wording that the terminal and the reports share."""
