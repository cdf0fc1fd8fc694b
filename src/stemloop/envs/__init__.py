"""Environments, tools and rewards, and the built-in tasks."""
