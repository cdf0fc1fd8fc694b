"""Measuring a model on held-out tasks."""
