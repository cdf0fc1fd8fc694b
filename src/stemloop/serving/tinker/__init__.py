"""The API of the Tinker SDK, on top of sessions."""
