prompt: null
image: null
target:
  path: HuggingFaceTB/SmolLM2-360M-Instruct
  revision: a10cc1512eabd3dde888204e902eca88bddb4951
  weights: q8a8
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
  _target_: drafters.NgramDrafter
  min_n: 2
  max_n: 4
also:
  suffix:
    _target_: drafters.SuffixDrafter
    max_tokens: 200000
  recycling:
    _target_: drafters.RecyclingDrafter
    top_k: 8
    nodes: 32
  rest:
    _target_: drafters.RestDrafter
    corpus: outputs/experiments/contest-corpus.jsonl
    data:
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
  lookahead:
    _target_: drafters.LookaheadDrafter
    window: 3
    n: 3
    guesses: 3
    from_prompt: false
  medusa:
    _target_: drafters.MedusaDrafter
    path: outputs/experiments/contest-drafters/medusa
    weights: stored
    draft_vocab: null
    text_vocab: null
    recipe: {}
    tree: null
  hydra:
    _target_: drafters.HydraDrafter
    path: outputs/experiments/contest-drafters/hydra
    weights: stored
    draft_vocab: null
    text_vocab: null
    recipe: {}
    tree: null
  mtp:
    _target_: drafters.MtpDrafter
    path: outputs/experiments/contest-drafters/mtp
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
  eagle3:
    _target_: drafters.Eagle3Drafter
    path: outputs/experiments/contest-drafters/eagle3
    weights: stored
    draft_vocab: null
    text_vocab: null
    recipe: {}
  peagle:
    _target_: drafters.PEagleDrafter
    path: outputs/experiments/contest-drafters/peagle
    weights: stored
    draft_vocab: null
    text_vocab: null
    recipe: {}
  dflash:
    _target_: drafters.DFlashDrafter
    path: outputs/experiments/contest-drafters/dflash
    weights: stored
    draft_vocab: null
    text_vocab: null
    recipe:
      taps: null
      intermediate_size: null
      num_attention_heads: null
      num_key_value_heads: null
      head_dim: 64
      layers: 2
      block_size: 5
      attention_bias: true
      window: 256
      anchors: 0.7
      gamma: 2.0
  dflash2:
    _target_: drafters.DFlash2Drafter
    path: outputs/experiments/contest-drafters/dflash2
    weights: stored
    draft_vocab: null
    text_vocab: null
    recipe:
      taps: null
      intermediate_size: null
      num_attention_heads: null
      num_key_value_heads: null
      head_dim: 64
      layers: 2
      block_size: 5
      attention_bias: true
      window: 256
      anchors: 0.7
      gamma: 2.0
      selector_rank: 32
      lookup: false
  dspark:
    _target_: drafters.DSparkDrafter
    path: outputs/experiments/contest-drafters/dspark
    weights: stored
    draft_vocab: null
    text_vocab: null
    recipe: {}
  domino:
    _target_: drafters.DominoDrafter
    path: outputs/experiments/contest-drafters/domino
    weights: stored
    draft_vocab: null
    text_vocab: null
    recipe: {}
gate:
  _target_: specdec.FixedGate
  width: 4
  nodes: 0
  beam: 4
accept:
  rule: match
costs: null
foreign_costs: false
data:
  path: question.jsonl
  limit: 120
  categories: []
  seed: 1
  name: null
  subset: null
  split: null
  column: null
  encoding: null
  template: null
  ignore: []
  skip_unusable: false
  tasks:
    MT-Bench:
    - writing
    - roleplay
    - reasoning
    - math
    - coding
    - extraction
    - stem
    - humanities
    Translation:
    - translation
    Summary:
    - summarization
    QA:
    - qa
    Maths:
    - math_reasoning
    RAG:
    - rag
max_tokens: 48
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
