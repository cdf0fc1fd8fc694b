"""The stemloop command."""
