drafter = ModelDrafter(target.with_layers([*range(12), *range(18, 30)]))
