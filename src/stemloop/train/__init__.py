"""The GRPO and SFT loops, written against `Sampler` and `Learner` alone."""
