"""Driver events from the kernel log."""
