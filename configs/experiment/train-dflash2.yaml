# @package _global_
# Trains the dflash2 drafter that ships. docs/training.md says which prompts to give as data.path.
defaults:
  - override /target: smollm2-360m
  - override /drafter: dflash2

target:
  weights: q8a8
max_tokens: 192
train:
  answers: outputs/smollm2-360m-answers
  tokens: 1500000
  taps: [2, 22, 30]
  weights: q8
  epochs: 1.4
  batch_tokens: 1792
