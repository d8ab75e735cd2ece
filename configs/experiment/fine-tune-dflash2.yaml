# @package _global_
# Fine-tunes the dflash2 drafter that ships, on stored answers. docs/training.md says which.
defaults:
  - train-dflash2

max_tokens: 320
train:
  init: smollm2-360m-dflash2
  answers: outputs/smollm2-360m-stored-answers
  tokens: null
  held_out: 250
  learning_rate: 0.001
  epochs: 1
  evaluations: 1
drafter:
  recipe:
    lookup: true
