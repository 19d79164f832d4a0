"""Work items, and the queue that hands them out."""
