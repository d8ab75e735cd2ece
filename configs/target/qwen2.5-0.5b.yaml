path: Qwen/Qwen2.5-0.5B-Instruct
weights: q8
small_model: null
shape: [896, 24, 151936]
drafters:
  - drafter=ngram
