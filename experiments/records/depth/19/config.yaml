prompt: null
image: null
target:
  path: HuggingFaceTB/SmolLM2-360M-Instruct
  revision: a10cc1512eabd3dde888204e902eca88bddb4951
  weights: q8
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
  _target_: drafters.SyntheticDrafter
  acceptance: 0.9
  wrong_from: null
also: {}
gate:
  _target_: specdec.FixedGate
  width: 8
  nodes: 0
  beam: 4
accept:
  rule: match
costs: null
foreign_costs: false
data:
  path: null
  limit: 24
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
max_tokens: 96
batch_size: 1
seed: 0
stop: []
sampling:
  temperature: 0.0
  top_k: 0
  top_p: 1.0
  min_p: 0.0
  repetition_penalty: 1.0
  presence_penalty: 0.0
  frequency_penalty: 0.0
chat:
  template_kwargs: {}
grammar:
  json_schema: null
  regex: null
load:
  rate: null
name: null
trace: null
repeat: 0
output_dir: null
