# @package _global_
# Trains the model drafter that ships, on stored answers. docs/training.md says which.
defaults:
  - override /target: smollm2-1.7b
  - override /drafter: model

max_tokens: 320
train:
  answers: outputs/smollm2-1.7b-stored-answers
  held_out: 250
  epochs: 1
  learning_rate: 0.002
  batch_tokens: 1024
  weights: q8
  evaluations: 1
drafter:
  prompt_tokens: 128
  recipe:
    taps: []
