# The original is a download of 55 GB. Of that, drafter=mtp fetches only the shards with its head.
path: mlx-community/Qwen3.8-27B-4bit
weights: stored
small_model: Qwen/Qwen3.5-0.8B
mtp_head: Qwen/Qwen3.8-27B
