import specdec
from drafters import NgramDrafter

target = specdec.load_target("HuggingFaceTB/SmolLM2-360M-Instruct", weights="q8")
result = specdec.generate(target, "Why is the sky blue?", drafter=NgramDrafter(), max_tokens=64)
print(result.text)
