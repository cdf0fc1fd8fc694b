"""`stemloop curate`: from traces to SFT data and GRPO tasks. Start at curate.py."""
