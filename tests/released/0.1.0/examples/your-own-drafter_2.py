import specdec
from pairs import PairDrafter

target = specdec.load_target("HuggingFaceTB/SmolLM2-135M-Instruct", weights="q8")
specdec.check_drafter(PairDrafter(), target)
result = specdec.generate(target, "List the multiplication table of 3.", drafter=PairDrafter())
print(result.text, len(result.tokens), len(result.rounds))
