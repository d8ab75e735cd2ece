# @package _global_
# What `make run` runs: the small model and n-gram lookup, with short answers.
defaults:
  - /drafter@also.ngram: ngram

max_tokens: 24
