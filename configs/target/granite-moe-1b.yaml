path: ibm-granite/granite-3.1-1b-a400m-instruct
weights: q8
small_model: HuggingFaceTB/SmolLM2-135M-Instruct
