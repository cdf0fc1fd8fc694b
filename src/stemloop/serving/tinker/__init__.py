"""A server that the Tinker SDK can train against."""
