"""Renders records as tables, figures and a page. Nothing here loads MLX."""
