# @package _global_
# The nine drafters that experiments/paper/contest.py trains, beside those with no weights.
defaults:
  - /drafter@also.suffix: suffix
  - /drafter@also.recycling: recycling
  - /drafter@also.rest: rest
  - /drafter@also.lookahead: lookahead
  - /drafter@also.medusa: medusa
  - /drafter@also.hydra: hydra
  - /drafter@also.mtp: mtp
  - /drafter@also.eagle3: eagle3
  - /drafter@also.peagle: peagle
  - /drafter@also.dflash: dflash
  - /drafter@also.dflash2: dflash2
  - /drafter@also.dspark: dspark
  - /drafter@also.domino: domino
  - override /target: smollm2-360m
  - override /drafter: ngram
  - override /gate: fixed
  - override /data: spec-bench

target:
  weights: q8a8 # as in training
also:
  rest: {corpus: outputs/experiments/contest-corpus.jsonl}
  lookahead: {window: 3, n: 3, guesses: 3} # at most 12 rows a pass, where its paper's 56 need a GPU
  medusa: {path: outputs/experiments/contest-drafters/medusa}
  hydra: {path: outputs/experiments/contest-drafters/hydra}
  mtp: {path: outputs/experiments/contest-drafters/mtp}
  eagle3: {path: outputs/experiments/contest-drafters/eagle3}
  peagle: {path: outputs/experiments/contest-drafters/peagle}
  dflash: {path: outputs/experiments/contest-drafters/dflash}
  dflash2: {path: outputs/experiments/contest-drafters/dflash2}
  dspark: {path: outputs/experiments/contest-drafters/dspark}
  domino: {path: outputs/experiments/contest-drafters/domino}
gate:
  width: 4
max_tokens: 48
explain: 0
