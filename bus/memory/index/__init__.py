"""Memory's search index. It works on arrays in this process, and knows nothing of Redis."""
