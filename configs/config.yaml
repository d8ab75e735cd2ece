# specdec/options/schema.py declares every option, and docs/configuration.md describes them.
defaults:
  - specdec_defaults
  - target: smollm2-1.7b
  - drafter: auto
  - gate: cost
  - accept: match
  - data: null
  - experiment: null
  - _self_
