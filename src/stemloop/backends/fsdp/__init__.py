"""A `Learner` whose model is sharded over several processes with FSDP2."""
