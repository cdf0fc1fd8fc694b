"""Where the `Sampler` and `Learner` run: in this process, on FSDP ranks, on Ray or on a server."""
