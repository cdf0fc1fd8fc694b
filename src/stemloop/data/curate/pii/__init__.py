"""Finding personal data (PII) and secrets, and replacing them."""
