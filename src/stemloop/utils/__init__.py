"""Plumbing that knows nothing of training: files, secrets, timeouts and the console."""
