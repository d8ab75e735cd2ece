"""Files and folders that jobs write and read back. Nothing here loads MLX."""
