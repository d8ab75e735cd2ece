target:
  path: HuggingFaceTB/SmolLM2-360M-Instruct
  weights: stored
  kernels: auto
  threads: null
  adapter: null
  kv_bits: null
  small_model: HuggingFaceTB/SmolLM2-135M-Instruct
drafter:
  _target_: cell.CellDrafter
gate:
  _target_: specdec.CostGate
  width: 8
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
  template: null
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
stop: []
also: {}
train:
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
  weights: bf16
  width: 4
  evaluations: 4
  checkpoint_seconds: 120.0
costs: null
foreign_costs: false
trace: null
repeat: 0
output_dir: null
