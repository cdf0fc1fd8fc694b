"""Readers of users' data files, and the one parser from a row to a conversation."""
