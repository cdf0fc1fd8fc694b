"""The built-in `math` task."""
