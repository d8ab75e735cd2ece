_target_: drafters.ModelDrafter
path: ${target.small_model}
weights: q8
adapted: false
prompt_tokens: null # all
copies: false
guesses: 0
use_taps: true
draft_vocab: null
text_vocab: null
recipe: {}
