"""The one reader of rows: chat data, request logs and feedback, as traces."""
