"""Call a `Sampler` or `Learner` that runs in another process, over any transport."""
