# @package _global_
# Four drafters on a sample of Spec-Bench. Give its question.jsonl as data.path.
defaults:
  - /drafter@also.model: model
  - /drafter@also.mtp: mtp
  - /drafter@also.dflash2: dflash2
  - override /target: smollm2-360m
  - override /drafter: ngram
  - override /data: spec-bench

data:
  limit: 36
