results = specdec.generate_batch(target, ["Why do cats purr?", "Name a river."], batch_size=8)
