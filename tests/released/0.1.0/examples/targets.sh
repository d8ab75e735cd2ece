specdec check                    # the default target and drafter
specdec check target=qwen3-1.7b
