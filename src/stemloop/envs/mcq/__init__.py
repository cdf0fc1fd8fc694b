"""The built-in `mcq` environment: multiple-choice questions."""
