import specdec
from drafters import NgramDrafter

target = specdec.load_target("HuggingFaceTB/SmolLM2-360M-Instruct", weights="q8")
engine = specdec.Engine(target, NgramDrafter(), batch_size=4)

story = engine.add(specdec.Request("Tell a long story.", max_tokens=200))
engine.step()
engine.add(specdec.Request("Name a river.", max_tokens=16, sampling=specdec.Sampling(0.7), seed=1))
engine.cancel(story)

while engine.busy:
    for chunk in engine.step():
        if chunk.result:
            print(chunk.id, chunk.result.finish_reason, repr(chunk.result.text))
