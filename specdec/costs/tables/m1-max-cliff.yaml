kind: published
model: Qwen3.8-27B
note: >-
  Whole DFlash2 rounds of Qwen3.8-27B on an M1 Max with older kernels, in plain steps, as published by mlx-bun.
  Use it to compare gates, never to rank drafters.
whole_rounds: true
relative: true
verify_ms: {1: 1, 2: 1.89, 3: 2.35, 4: 2.97, 5: 12.22, 6: 13.16, 7: 13.02, 8: 12.88}
