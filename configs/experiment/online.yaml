# @package _global_
# The shipped MTP head, frozen and learning, on a task that it has not seen. docs/online.md says which sentences to give as data.path.
defaults:
  - override /target: smollm2-360m
  - override /drafter: mtp
  - override /gate: fixed
  - /drafter@also.online: mtp

target:
  weights: q8a8
gate:
  width: 4
also:
  online:
    online: true
data:
  template: "Write a multiple-choice quiz question about this sentence, with four options and the answer.\n\n{prompt}"
max_tokens: 64
batch_size: 4
explain: 0
