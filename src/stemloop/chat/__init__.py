"""Messages to tokens, and sampled tokens back to messages."""
