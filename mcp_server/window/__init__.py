"""What a host's own server does beside the tools: it holds the window's name, and answers its hooks."""
