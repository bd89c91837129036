"""Shows what the API gives. Only `render` can be imported without Textual. Internal."""
