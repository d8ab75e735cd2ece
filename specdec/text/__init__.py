"""Reads the text, JSON, YAML and CSV that users save. Nothing here loads MLX."""
