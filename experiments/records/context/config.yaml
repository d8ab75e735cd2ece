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
  parts:
    first:
      _target_: drafters.NgramDrafter
      min_n: 2
      max_n: 4
    second:
      _target_: drafters.MtpDrafter
      path: null
      weights: q4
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
  _target_: drafters.MixDrafter
  enough: 0.7
  calibration:
  - 0.023
  - 0.814
  - -0.615
  - 0.828
  - 1.068
  - -0.87
  - -0.535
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
  path: context.jsonl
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
max_tokens: 128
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
