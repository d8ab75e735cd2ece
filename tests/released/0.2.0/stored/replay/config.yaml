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
  _target_: drafters.MtpDrafter
  path: stored/mtp
  weights: stored
  draft_vocab: null
  text_vocab: null
  norm_offset: null
  recipe:
    intermediate_size: null
    num_attention_heads: null
    num_key_value_heads: null
    head_dim: null
    window: 256
    depth: 4
    regression: 0.5
gate:
  _target_: specdec.CostGate
  width: 8
  nodes: 31
  beam: 1
accept:
  rule: match
data:
  path: few.jsonl
  limit: 3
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
costs: written.yaml
foreign_costs: false
trace: stored-0.2/trace
repeat: 0
output_dir: null
