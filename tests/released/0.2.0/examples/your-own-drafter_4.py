import specdec
from recycle import RecycleDrafter

target = specdec.load_target("HuggingFaceTB/SmolLM2-135M-Instruct", weights="q8")
drafter = RecycleDrafter()
specdec.check_drafter(drafter, target)
for prompt in ["Why is the sky blue?", "Why is the sea blue?"]:
    result = specdec.generate(target, prompt, drafter=drafter, max_tokens=64)
    print(len(drafter.successor), "tokens have a successor, after", len(result.rounds), "rounds")
