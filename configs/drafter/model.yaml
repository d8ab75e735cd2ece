_target_: drafters.ModelDrafter
path: HuggingFaceTB/SmolLM2-135M-Instruct
weights: q8
