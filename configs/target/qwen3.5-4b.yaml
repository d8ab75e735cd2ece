path: Qwen/Qwen3.5-4B
weights: q4-calibrated
small_model: Qwen/Qwen3.5-0.8B
shape: [2560, 32, 248320]
drafters:
  - drafter=mtp drafter.path=Qwen/Qwen3.5-4B drafter.weights=q8
  - drafter=dflash drafter.path=z-lab/Qwen3.5-4B-DFlash drafter.weights=q8
  - drafter=model drafter.path=Qwen/Qwen3.5-0.8B drafter.weights=q4 drafter.prompt_tokens=128
