path: ibm-granite/granite-3.1-1b-a400m-instruct
weights: q8
small_model: HuggingFaceTB/SmolLM2-135M-Instruct
shape: [1024, 24, 49155]
drafters:
  - drafter=ngram
  - drafter=model drafter.weights=q4-calibrated+embed_tokens:q8 drafter.prompt_tokens=128
