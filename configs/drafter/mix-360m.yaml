# The fastest mix found for SmolLM2-360M, fitted and chosen on training prompts: n-gram lookup where
# its match is long, and otherwise the MTP head at 4 bits.
defaults:
  - mix
  - _self_

enough: 0.7
calibration: [0.023, 0.814, -0.615, 0.828, 1.068, -0.87, -0.535]
parts:
  second:
    weights: q4
