_target_: drafters.PEagleDrafter
path: null
weights: stored
draft_vocab: null
text_vocab: null
recipe: {}
