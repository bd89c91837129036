"""Answers to the API's questions. They only read."""
