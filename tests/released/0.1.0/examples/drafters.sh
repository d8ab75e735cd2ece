specdec generate target=smollm2-360m drafter=mtp prompt="What is 15% of 240?"
specdec run target=qwen3-8b drafter=dflash drafter.path=z-lab/Qwen3-8B-DFlash-b16 drafter.weights=q8
