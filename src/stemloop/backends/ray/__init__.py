"""Learners, samplers and environment workers as Ray actors."""
