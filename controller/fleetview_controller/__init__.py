"""The one part that talks to a scheduler."""
