target.logits([1, 2, 3])  # (3, vocabulary), from an empty cache

cache = target.new_cache()
target.forward([specdec.Rows(cache, [1, 2, 3], logits=0)])
cache.commit()

tree = specdec.Rows(cache, [4, 5, 6], parents=[-1, 0, 0])  # 5 and 6 both follow 4
(output,) = target.forward([tree], taps=[10, "final"])
print(output.logits.shape, output.taps[10].shape)
cache.commit([0, 2])  # keeps 4 and 6; cache.rollback() would drop all three
