"""Sessions: an adapter to write your own training loop against, in this process or on a server."""
