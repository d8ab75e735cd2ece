import specdec
from echo import EchoDrafter

target = specdec.load_target("HuggingFaceTB/SmolLM2-360M-Instruct", weights="q8")
specdec.check_drafter(EchoDrafter(), target)
result = specdec.generate(target, "List the multiplication table of 3.", drafter=EchoDrafter())
print(len(result.tokens), "tokens in", len(result.rounds), "rounds")
