path: HuggingFaceTB/SmolLM3-3B
weights: q4-calibrated
small_model: HuggingFaceTB/SmolLM2-135M-Instruct
shape: [2048, 36, 128256]
drafters:
  - drafter=model drafter.weights=q4-calibrated+embed_tokens:q6 drafter.prompt_tokens=96
