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
  _target_: drafters.ModelDrafter
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  weights: q8
  adapted: false
  prompt_tokens: null
  draft_vocab: null
  text_vocab: null
  recipe: {}
gate:
  _target_: specdec.FixedGate
  width: 3
  nodes: 0
  beam: 4
accept:
  rule: match
data:
  path: null
  limit: null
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
max_tokens: 4096
seed: 0
batch_size: 32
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
costs: written.yaml
foreign_costs: false
trace: null
repeat: 0
output_dir: null
