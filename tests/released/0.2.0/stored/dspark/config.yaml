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
  _target_: drafters.DSparkDrafter
  path: null
  weights: stored
  draft_vocab: null
  text_vocab: null
  recipe:
    layers: 1
    intermediate_size: 64
    taps:
    - 1
gate:
  _target_: specdec.CostGate
  width: 8
  nodes: 31
  beam: 1
accept:
  rule: match
data:
  path: prompts.jsonl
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
max_tokens: 24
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
train:
  init: null
  loss: kl
  answers: shared
  tokens: null
  taps: []
  held_out: 96
  vocabulary: 8192
  epochs: 30
  batch_tokens: 128
  learning_rate: 0.005
  weight_decay: 0.2
  temperature: 1.0
  byte_products: true
  weights: q4
  width: 4
  evaluations: 4
  checkpoint_seconds: 120.0
load:
  rate: null
costs: null
foreign_costs: false
trace: null
repeat: 0
output_dir: null
