path: Qwen/Qwen3-8B
weights: q4-calibrated
small_model: Qwen/Qwen3-0.6B
shape: [4096, 36, 151936]
drafters:
  - drafter=eagle3 drafter.path=RedHatAI/Qwen3-8B-speculator.eagle3 drafter.weights=q8
  - drafter=dflash drafter.path=z-lab/Qwen3-8B-DFlash-b16 drafter.weights=q8
  - drafter=dspark drafter.path=deepseek-ai/dspark_qwen3_8b_block7 drafter.weights=q8
  - drafter=model drafter.path=Qwen/Qwen3-0.6B drafter.weights=q4 drafter.prompt_tokens=128
