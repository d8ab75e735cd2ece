# The original is a download of 55 GB. Of that, drafter=mtp fetches only the shards with its head.
path: mlx-community/Qwen3.8-27B-4bit
weights: stored
small_model: Qwen/Qwen3.5-0.8B
mtp_head: Qwen/Qwen3.8-27B
shape: [5120, 64, 248320]
drafters:
  - drafter=mtp drafter.path=Qwen/Qwen3.8-27B drafter.weights=q8
  - drafter=dflash2 drafter.path=z-lab/Qwen3.8-27B-DFlash2 drafter.weights=q8
  - drafter=model drafter.path=Qwen/Qwen3.5-0.8B drafter.weights=q4 drafter.prompt_tokens=128
