path: HuggingFaceTB/SmolVLM-256M-Instruct
weights: q8
small_model: HuggingFaceTB/SmolLM2-135M-Instruct
shape: [576, 30, 49280]
drafters:
  - drafter=ngram
