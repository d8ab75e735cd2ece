# mlx-bun's 3.2 bits, a download of 12 GB. On a Mac it needs target.kernels=metal to stay packed.
path: mlx-bun/Qwen3.8-27B-Trellis-3.2bpw
weights: stored
small_model: Qwen/Qwen3.5-0.8B
shape: [5120, 64, 248320]
drafters:
  - drafter=mtp
  - drafter=dflash2 drafter.path=z-lab/Qwen3.8-27B-DFlash2 drafter.weights=q4
  - drafter=model drafter.path=Qwen/Qwen3.5-0.8B drafter.weights=q4 drafter.prompt_tokens=128
