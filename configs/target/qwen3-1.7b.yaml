path: Qwen/Qwen3-1.7B
weights: q4-calibrated
small_model: Qwen/Qwen3-0.6B
