path: Qwen/Qwen3.8-27B
weights: q4-calibrated
small_model: Qwen/Qwen3.5-0.8B
