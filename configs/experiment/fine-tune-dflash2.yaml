# @package _global_
# Fine-tunes the dflash2 drafter that ships. docs/training.md says which prompts to give as data.path.
defaults:
  - train-dflash2

train:
  init: smollm2-360m-dflash2
  answers: outputs/smollm2-360m-broad-answers
  tokens: 160000
  held_out: 48
  learning_rate: 0.002
  epochs: 1
