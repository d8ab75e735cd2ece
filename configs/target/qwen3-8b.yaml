path: Qwen/Qwen3-8B
weights: q4-calibrated
small_model: Qwen/Qwen3-0.6B
