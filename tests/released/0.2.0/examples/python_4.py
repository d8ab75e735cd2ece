samples = specdec.generate(target, "Name a river.", n=4, temperature=0.8, max_tokens=16, logprobs=3)
print(len(samples), "samples:", [sample.text for sample in samples])
print(samples[0].logprobs[0])  # token, logprob, top (a dict of three) and entropy
