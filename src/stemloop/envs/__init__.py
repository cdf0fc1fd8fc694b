"""Tasks and their rewards."""
