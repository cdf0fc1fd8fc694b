"""The built-in multiple-choice task, `mcq`."""
