_target_: drafters.DFlash2Drafter
path: null # the one that ships for the target
weights: stored
draft_vocab: null
text_vocab: null
recipe:
  taps: null
  intermediate_size: null
  num_attention_heads: null
  num_key_value_heads: null
  head_dim: 64
  layers: 2
  block_size: 5
  attention_bias: true
  window: 256
  anchors: 0.7
  gamma: 2.0
  selector_rank: 32
  lookup: false
