"""Where the `Sampler` and `Learner` run: here, on FSDP ranks, on Ray or on a server."""
