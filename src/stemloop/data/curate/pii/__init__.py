"""Finding personal data (PII) and secrets, and replacing them. Start at redact.py."""
