specdec generate target=smollm2-360m drafter=ngram prompt=Hi
specdec generate target.path=HuggingFaceTB/SmolLM2-135M-Instruct target.weights=q8 drafter=ngram prompt=Hi
