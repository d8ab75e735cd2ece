_target_: drafters.MedusaDrafter
path: null
weights: stored
draft_vocab: null
text_vocab: null
recipe: {}
tree: null # the gate shapes the draft; or paper, or paths of ranks
