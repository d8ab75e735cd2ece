"""Times drafters against plain decoding on a set of prompts, and records the results."""
