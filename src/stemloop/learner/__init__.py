"""The in-process `Learner`: losses, the forward and backward pass, and the optimizer."""
