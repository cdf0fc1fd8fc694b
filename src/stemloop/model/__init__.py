"""Loading models, and running them on a prefix tree."""
