import specdec

target = specdec.load_target("HuggingFaceTB/SmolVLM-256M-Instruct", weights="q8")
print(specdec.generate(target, "What is in this picture?", images=["cat.jpg"]).text)
