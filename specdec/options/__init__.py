"""The commands' options, and the config that a job saves. Nothing here loads MLX."""
