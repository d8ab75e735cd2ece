"""The machine: what it is, its memory, its cores and its terminal."""
