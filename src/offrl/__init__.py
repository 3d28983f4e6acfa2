"""Offline reinforcement learning: from logged episodes to an honest comparison of methods."""

import lazy_loader

# The names in __init__.pyi are imported on first use, so that `offrl --help` does not wait for JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
