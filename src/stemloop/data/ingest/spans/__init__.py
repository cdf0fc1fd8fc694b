"""Rebuilding conversations from tracing tools' spans."""
