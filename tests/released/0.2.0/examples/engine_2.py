prefixes = specdec.PrefixCache(target, max_bytes=2**30)
chat = [{"role": "user", "content": f"Name three primes in {list(range(100))}."}]
first = specdec.generate(target, chat, prefix_cache=prefixes, max_tokens=32)

chat += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "Two more."}]
second = specdec.generate(target, chat, prefix_cache=prefixes, max_tokens=32)
print(second.cached_tokens, "of", len(second.prompt_tokens), "tokens were reused")
