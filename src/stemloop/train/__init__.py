"""Training loops, written against Sampler and Learner alone."""
