"""Implementations of Sampler and Learner."""
