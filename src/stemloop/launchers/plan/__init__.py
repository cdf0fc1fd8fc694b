"""`plan`: estimating each GPU's memory before a job is launched."""
