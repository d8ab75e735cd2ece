specdec generate target=smollm2-360m drafter=ngram prompt="Name three rivers."
specdec run target=smollm2-360m drafter=ngram gate=fixed gate.width=3 data.limit=5 output_dir=first
specdec run first/config.yaml gate.width=5 output_dir=second
