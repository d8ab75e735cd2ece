# @package _global_
# For any target: the small model and n-gram lookup, with short answers.
defaults:
  - /drafter@also.ngram: ngram
  - override /drafter: model

max_tokens: 24
