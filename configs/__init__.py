"""Hydra configs. They are installed as `specdec.configs`."""
