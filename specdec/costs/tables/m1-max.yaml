kind: published
model: Qwen3.8-27B
note: >-
  Whole DFlash2 rounds of Qwen3.8-27B on an M1 Max, in plain steps, as published by mlx-bun.
  Use it to compare gates, never to rank drafters.
whole_rounds: true
relative: true
verify_ms: {1: 1, 2: 1.77, 3: 1.95, 4: 1.98, 5: 2.00, 6: 2.03, 7: 2.04, 8: 2.05, 16: 3.46, 32: 6.4}
