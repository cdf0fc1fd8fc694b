"""`audit`: checking a reward and its tasks before training on them."""
