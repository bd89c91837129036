"""When each GPU was usable, and the totals over a period."""
