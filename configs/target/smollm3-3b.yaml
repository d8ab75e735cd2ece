path: HuggingFaceTB/SmolLM3-3B
weights: q4-calibrated
small_model: HuggingFaceTB/SmolLM2-135M-Instruct
