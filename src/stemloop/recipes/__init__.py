"""The training commands. Each takes a config, picks a backend and runs a loop."""
