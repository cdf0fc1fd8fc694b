"""Prefix trees over token ids. Integers only."""
