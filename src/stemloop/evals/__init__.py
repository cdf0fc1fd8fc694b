"""Evaluating a model, comparing two evaluations, and auditing a reward."""
