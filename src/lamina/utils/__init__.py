"""Plumbing that knows nothing of models: the host, memory and files."""
