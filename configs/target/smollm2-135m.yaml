path: HuggingFaceTB/SmolLM2-135M-Instruct
weights: q8
small_model: HuggingFaceTB/SmolLM2-135M-Instruct
shape: [576, 30, 49152]
drafters:
  - drafter=ngram
