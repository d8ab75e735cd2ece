import specdec
from drafters import NgramDrafter

target = specdec.load_target("HuggingFaceTB/SmolLM2-360M-Instruct", weights="q8")
result = specdec.generate(target, "Why is the sky blue?", drafter=NgramDrafter(), max_tokens=64)
print(result.text, len(result.tokens), len(result.rounds), result.finish_reason)

for chunk in specdec.stream(target, "Name three rivers.", temperature=0.7, seed=1):
    print(chunk.text, end="")
