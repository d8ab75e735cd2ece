# @package _global_
# Trains the model drafter that ships. docs/training.md says which prompts to give as data.path.
defaults:
  - override /target: smollm2-1.7b
  - override /drafter: model

max_tokens: 160
train:
  answers: outputs/smollm2-1.7b-answers
  tokens: 160000
  held_out: 48
  epochs: 1
  learning_rate: 0.002
  batch_tokens: 512
  weights: q8
drafter:
  prompt_tokens: 128
