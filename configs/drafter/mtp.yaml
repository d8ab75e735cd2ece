_target_: drafters.MtpDrafter
path: ${target.mtp_head} # if null, the one that ships for the target, or else the target's own head
weights: stored
draft_vocab: null
text_vocab: null
norm_offset: null # detected
recipe:
  intermediate_size: null
  num_attention_heads: null
  num_key_value_heads: null
  head_dim: null
  window: 256
  depth: 4
  regression: 0.5
  lookup: false
