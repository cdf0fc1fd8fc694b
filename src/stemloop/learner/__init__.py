"""The in-process `Learner`: forward and backward passes, and the optimizer.

A new loss goes in losses.py.
"""
