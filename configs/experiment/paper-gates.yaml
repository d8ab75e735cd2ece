# @package _global_
# For `trace`, with any drafter. Give data.path the test.jsonl of experiments/drafters/prompts.py.
defaults:
  - override /target: smollm2-360m

data:
  limit: 42
