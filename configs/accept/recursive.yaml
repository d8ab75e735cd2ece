rule: recursive
