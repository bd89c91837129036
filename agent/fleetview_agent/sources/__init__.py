"""What the agent observes."""
