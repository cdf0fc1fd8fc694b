"""From production logs to training data."""
