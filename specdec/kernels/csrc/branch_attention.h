// Attention for training, where many drafts branch off each text, and its gradient.
#pragma once

#include "backend.h"

namespace specdec {

// `order` (keys,) lists the keys so that each row sees two runs of that list, which `ranges`
// (rows, 4) gives as [first, end) twice: a long run that its neighbours mostly share, and a short
// one of its own. Both arrays are int32.
struct BranchInputs {
  mx::array queries;       // (rows, heads * dim)
  mx::array keys, values;  // (keys, kv_heads * dim)
  mx::array order, ranges;
  int dim;
  float scale;
};

// Returns (rows, heads * dim). Given the result's gradient, it returns those of the queries, the
// keys and the values instead, one after another in a flat array.
mx::array branch_attention(std::shared_ptr<Backend> backend, const BranchInputs& inputs,
                           const std::optional<mx::array>& gradient);

}  // namespace specdec
