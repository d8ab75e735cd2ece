// Draws a token from each row of logits, with noise that depends only on a key and the token.
#pragma once

#include "backend.h"

namespace specdec {

struct Filters {
  float temperature;  // 0 takes the argmax
  int top_k;          // 0 keeps all
  float top_p, min_p;
};

// logits: (rows, vocabulary), with a key for each row. Returns (rows,) int32.
mx::array sample(std::shared_ptr<Backend> backend, const mx::array& logits,
                 std::vector<uint64_t> keys, Filters filters);

// The first `count` tokens to finish the race of `sample`, with no filter but a temperature above
// 0. Returns (rows, count) int32, with -1 where a row has no further possible token.
mx::array race(std::shared_ptr<Backend> backend, const mx::array& logits,
               std::vector<uint64_t> keys, float temperature, int count);

// As `Kernels.penalise`. draft: (count,) int32. An id outside the vocabulary is passed over.
mx::array penalise(std::shared_ptr<Backend> backend, const mx::array& logits,
                   std::vector<int32_t> tokens, const mx::array& draft, float repetition,
                   float presence, float frequency, int prompt_length);

// The probabilities that `sample` draws from, at a temperature above 0.
mx::array probs(std::shared_ptr<Backend> backend, const mx::array& logits, Filters filters);

}  // namespace specdec
