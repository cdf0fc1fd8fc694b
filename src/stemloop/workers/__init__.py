"""Call a `Sampler` or `Learner` that runs in another process.

The client (`client.py`) turns each call into a message (`messages.py`). A transport
(`transport.py`) carries it to one or more workers (`worker.py`), which hold the model.
"""
