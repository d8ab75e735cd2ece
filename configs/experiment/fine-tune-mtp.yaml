# @package _global_
# Fine-tunes the mtp drafter that ships. docs/training.md says which prompts to give as data.path.
defaults:
  - train-mtp

train:
  init: smollm2-360m-mtp
  answers: outputs/smollm2-360m-broad-answers
  tokens: 160000
  held_out: 48
  learning_rate: 0.002
  epochs: 1
