"""Finding words: what matches, and the index that says where in the log to look."""
