path: HuggingFaceTB/SmolLM2-360M-Instruct
weights: q8
small_model: HuggingFaceTB/SmolLM2-135M-Instruct
shape: [960, 32, 49152]
drafters:
  - drafter=mix-360m
  - drafter=mtp
  - drafter=dflash2
  - drafter=ngram
