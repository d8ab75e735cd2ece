path: HuggingFaceTB/SmolLM2-1.7B-Instruct
weights: q4-calibrated
small_model: HuggingFaceTB/SmolLM2-135M-Instruct
shape: [2048, 24, 49152]
drafters:
  - experiment=headline
