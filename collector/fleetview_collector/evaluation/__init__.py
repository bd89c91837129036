"""Runs analysis over new data, and stores the incidents that it finds."""
