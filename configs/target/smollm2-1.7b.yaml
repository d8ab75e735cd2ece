path: HuggingFaceTB/SmolLM2-1.7B-Instruct
weights: q4
