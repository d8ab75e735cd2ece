path: Qwen/Qwen3.5-4B
weights: q4-calibrated
small_model: Qwen/Qwen3.5-0.8B
