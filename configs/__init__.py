"""Hydra configs. They are installed as `specdec.configs`."""

from specdec.options.config import store_defaults

store_defaults()
