"""A model to write your own training loop against, in this process or on a server."""
