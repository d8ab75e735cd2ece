# @package _global_
# Trains the mtp drafter that ships. docs/training.md says which prompts to give as data.path.
defaults:
  - override /target: smollm2-360m
  - override /drafter: mtp

target:
  weights: q8a8
max_tokens: 192
train:
  answers: outputs/smollm2-360m-answers
  tokens: 1500000
  taps: [2, 22, 30]
  weights: q8
  epochs: 2.1
drafter:
  recipe:
    intermediate_size: 2048
    depth: 3
