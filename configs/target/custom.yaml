# What `target.path=` selects when no named target is given.
path: ???
weights: stored
small_model: HuggingFaceTB/SmolLM2-135M-Instruct
