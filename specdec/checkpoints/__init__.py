"""Reads and writes a model's files: its config, its tensors and its adapter."""
