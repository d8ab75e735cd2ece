"""Lossless speculative decoding on MLX. `__init__.pyi` lists the public names."""

import lazy_loader

# Each name is imported on first use, so that `specdec --help` need not load MLX and transformers.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
