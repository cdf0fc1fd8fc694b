"""Stemloop turns an agent's production traces into a better, smaller open model.

__init__.pyi lists the public API and where each name is defined. To read how training works,
start at train/grpo.py.
"""

import lazy_loader

__version__ = "0.1.0"
# Importing on first use keeps `stemloop --help` quick.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
