# @package _global_
# Three drafters and a mix, on Spec-Bench. Give its question.jsonl as data.path.
defaults:
  - /drafter@also.mix: mix
  - /drafter@also.mtp: mtp
  - /drafter@also.dflash2: dflash2
  - override /target: smollm2-360m
  - override /drafter: ngram
  - override /data: spec-bench

also:
  mix: {enough: 0.5}
