"""The built-in `toolcall` task."""
