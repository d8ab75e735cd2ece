# @package _global_
# Spec-Bench's own protocol: every question, at 1,024 tokens. Give its question.jsonl as data.path.
defaults:
  - override /target: smollm2-360m
  - override /drafter: mix-360m
  - override /data: spec-bench

max_tokens: 1024
explain: 0
