kind: published
model: Qwen3.8-27B
note: >-
  Whole DFlash2 rounds of Qwen3.8-27B on an M4 Pro, in plain steps, as published by mlx-bun.
  Use it to compare gates, never to rank drafters.
whole_rounds: true
relative: true
verify_ms: {1: 1, 2: 1.30, 3: 1.46, 4: 1.68, 5: 1.82, 6: 1.92, 7: 1.93, 8: 1.94}
