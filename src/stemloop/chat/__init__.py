"""Chat messages, chat templates and tool-call parsers. MLflow exports copy this package."""
