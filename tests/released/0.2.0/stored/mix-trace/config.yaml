target:
  path: HuggingFaceTB/SmolLM2-360M-Instruct
  weights: stored
  kernels: auto
  threads: null
  adapter: null
  kv_bits: null
  calibration: null
  exact: false
  rows: null
  mtp_head: null
  small_model: HuggingFaceTB/SmolLM2-135M-Instruct
drafter:
  parts:
    first:
      _target_: drafters.NgramDrafter
      min_n: 2
      max_n: 4
    second:
      _target_: drafters.ModelDrafter
      path: HuggingFaceTB/SmolLM2-135M-Instruct
      weights: q8
      adapted: false
      prompt_tokens: null
      draft_vocab: null
      text_vocab: null
      recipe: {}
  _target_: drafters.MixDrafter
  enough: null
  calibration: null
gate:
  _target_: specdec.CostGate
  width: 2
  nodes: 31
  beam: 1
accept:
  rule: match
data:
  path: few.jsonl
  limit: 2
  categories: []
  seed: 0
  name: null
  subset: null
  split: null
  column: null
  encoding: null
  template: null
  ignore: []
  skip_unusable: false
  tasks: {}
sampling:
  temperature: 0.0
  top_k: 0
  top_p: 1.0
  min_p: 0.0
  repetition_penalty: 1.0
max_tokens: 16
seed: 0
batch_size: 1
prompt: null
image: null
stop: []
chat:
  template_kwargs: {}
grammar:
  json_schema: null
  regex: null
also: {}
load:
  rate: null
costs: null
foreign_costs: false
trace: null
repeat: 0
output_dir: null
