"""What other programs wrote under ACMI's keys: reading it, and bringing it into the log."""
