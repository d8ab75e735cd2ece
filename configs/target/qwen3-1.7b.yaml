path: Qwen/Qwen3-1.7B
weights: q4-calibrated
small_model: Qwen/Qwen3-0.6B
shape: [2048, 28, 151936]
drafters:
  - drafter=ngram
  - drafter=eagle3 drafter.path=AngelSlim/Qwen3-1.7B_eagle3 drafter.weights=q8
  - drafter=model drafter.path=Qwen/Qwen3-0.6B drafter.weights=q4 drafter.prompt_tokens=128
