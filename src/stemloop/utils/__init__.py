"""Utilities that know nothing of training: files, secrets, retries, timeouts and the console."""
