"""The API's answers as Rich text, for the dashboard and the commands alike."""
