# @package _global_
# The budget that every drafter in the paper's contest gets. Each keeps its default recipe.
defaults:
  - override /target: smollm2-360m

target:
  weights: q8a8
max_tokens: 320
train:
  answers: outputs/experiments/contest-answers
  taps: [2, 22, 30]
  held_out: 40
  epochs: 1
  batch_tokens: 1024
  weights: q8
