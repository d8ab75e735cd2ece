_target_: drafters.DominoDrafter
path: null
weights: stored
draft_vocab: null
text_vocab: null
recipe: {}
