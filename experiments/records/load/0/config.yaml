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
  _target_: drafters.MtpDrafter
  path: null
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
    lookup: false
also: {}
gate:
  _target_: specdec.CostGate
  width: 8
  nodes: 31
  beam: 1
  memory: 64
accept:
  rule: match
costs: null
foreign_costs: false
data:
  path: test.jsonl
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
max_tokens: 64
batch_size: 32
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
  rate: 0.1
name: null
trace: null
repeat: 0
output_dir: null
