cache = target.new_cache()
output = target.prefill(cache, tokens, taps=["final"], logits=1)
other = cache.fork()  # or cache.fork(100), if cache.is_trimmable
