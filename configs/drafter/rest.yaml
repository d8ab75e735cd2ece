_target_: drafters.RestDrafter
corpus: null # a prompt file
data: # how to read it, as under data.
  column: null
  template: null
  ignore: []
  categories: []
  limit: null
  subset: null
  split: null
  encoding: null
  skip_unusable: false
nodes: 64
depth: 10
