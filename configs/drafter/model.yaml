_target_: drafters.ModelDrafter
path: ${target.small_model}
weights: q8
adapted: false
prompt_tokens: null # all
draft_vocab: null
text_vocab: null
recipe: {}
