# @package _global_
# The fastest lossless set-up found for the 1.7B at 4 bits, chosen on training prompts: n-gram
# lookup where its match is long, and otherwise the 135M at 4 bits, as it was trained for this target.
# That reads only the ends of a long prompt, and copies from the rest.
# For the paper's prompts, add data=spec-bench data.path=question.jsonl.
defaults:
  - override /target: smollm2-1.7b
  - override /drafter: mix
  - override /drafter@drafter.parts.second: model

drafter:
  enough: 0.7
  calibration: [0.429, 0.95, -0.814, 0.49, 1.165, -1.095, -0.182]
  parts:
    second:
      adapted: true
      weights: q4-calibrated+embed_tokens:q8
      prompt_tokens: 128
      copies: true
      guesses: 3
