#include "sample.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace specdec {
namespace {

// MurmurHash3's finaliser.
uint32_t mix(uint32_t h) {
  h = (h ^ h >> 16) * 0x85ebca6b;
  h = (h ^ h >> 13) * 0xc2b2ae35;
  return h ^ h >> 16;
}

// In (0, 1). stock/sample.py makes the same numbers.
float uniform(uint64_t key, uint32_t token) {
  return (int32_t(mix(mix(token ^ uint32_t(key)) + uint32_t(key >> 32)) >> 9) + 0.5f) * 0x1p-23f;
}

// Visits the few tokens that pass a test, which a visit may tighten. Blocks are tested as vectors.
template <typename Test, typename Visit>
void for_each_passing(int n, Test passes, Visit visit) {
  constexpr int kBlock = 32;
  for (int first = 0; first < n; first += kBlock) {
    const int end = std::min(n, first + kBlock);
    int any = 0;
#pragma omp simd reduction(| : any)
    for (int token = first; token < end; ++token) any |= passes(token);
    for (int token = first; any && token < end; ++token) {
      if (passes(token)) visit(token);
    }
  }
}

// The k-th largest logit. `kept` has room for them all.
float kth_largest(const float* logits, int n, int k, float* kept) {
  float floor = -INFINITY;
  int count = 0;
  auto keep_best = [&] {
    std::nth_element(kept, kept + k - 1, kept + count, std::greater());
    floor = kept[k - 1], count = k;
  };
  for_each_passing(
      n, [&](int i) { return logits[i] > floor; },
      [&](int i) {
        kept[count++] = logits[i];
        if (count == 2 * k) keep_best();
      });
  if (count >= k) keep_best();
  return floor;
}

// The lowest gap, logit - top, that the filters keep. Ties stay together. Weights cannot rank the
// tokens: at a high temperature, different logits round to the same weight.
float cutoff(const Isa& isa, const float* logits, float top, const float* weights, int n,
             float total, const Filters& filters) {
  const bool top_k = filters.top_k > 0 && filters.top_k < n, top_p = filters.top_p < 1;
  const float by_min_p = filters.temperature * std::log(filters.min_p);
  if (!top_k && !top_p) return by_min_p;

  float* ranked = scratch<struct Candidates>(n);
  float floor = top_k ? kth_largest(logits, n, filters.top_k, ranked) : -INFINITY;  // a logit
  if (top_p) {
    // All the weights below this add up to less than top-p drops, so they need no sorting.
    const float least = top_k ? 0 : std::min(1.0f, (1 - filters.top_p) * total / n);
    int count = 0;
    for_each_passing(
        n, [=](int i) { return (logits[i] >= floor) & (weights[i] >= least); },
        [&](int i) { ranked[count++] = logits[i]; });
    float* falling = scratch<struct CandidateWeights>(count);
    int sorted = 0;
    auto sort_to = [&](int end) {  // most rows reach top-p within their first few tokens
      std::nth_element(ranked + sorted, ranked + end - 1, ranked + count, std::greater());
      std::sort(ranked + sorted, ranked + end, std::greater());
      isa.exp_shifted(ranked + sorted, top, 1 / filters.temperature, end - sorted,
                      falling + sorted);
      sorted = end;
    };
    sort_to(top_k ? count : std::min(count, 64));
    double left = filters.top_p * (top_k ? std::accumulate(falling, falling + count, 0.0) : total);
    int last = 0;  // the likeliest token stays, however small top-p is
    while (last + 1 < count && (left -= falling[last]) > 0) {
      if (++last == sorted) sort_to(std::min(count, 4 * sorted));
    }
    floor = ranked[last];
  }
  return std::max(floor - top, by_min_p);
}

// An exponential race: token i finishes at -log(u_i) / weight_i, and the first one wins.
int draw(const Isa& isa, const float* logits, int n, uint64_t key, const Filters& filters) {
  int winner = isa.argmax(logits, n);
  if (filters.temperature == 0) return winner;
  float* weights = scratch<struct Weights>(n);
  const float top = logits[winner];
  const float total = isa.exp_shifted(logits, top, 1 / filters.temperature, n, weights);
  if (!(total >= 1)) return winner;  // NaNs, or no finite logit
  const float floor = cutoff(isa, logits, top, weights, n, total, filters);

  float best = -std::log(uniform(key, winner));
  // -log(u) >= 1 - u, which rules out nearly every token without a logarithm.
  auto may_win = [&](int token) { return 1 - uniform(key, token) < best * weights[token]; };
  auto is_kept = [=](int token) { return logits[token] - top >= floor; };
  auto run = [&](int token) {
    if (!is_kept(token) || !may_win(token)) return;
    const float time = -std::log(uniform(key, token)) / weights[token];
    if (time < best) best = time, winner = token;
  };
  floor == -INFINITY ? for_each_passing(n, may_win, run) : for_each_passing(n, is_kept, run);
  return winner;
}

// As `draw`, but keeps the first `count` to finish, in that order.
void rank(const Isa& isa, const float* logits, int n, uint64_t key, float temperature, int count,
          int32_t* winners) {
  const int likeliest = isa.argmax(logits, n);
  std::fill_n(winners, count, -1);
  winners[0] = likeliest;
  float* weights = scratch<struct Weights>(n);
  if (!(isa.exp_shifted(logits, logits[likeliest], 1 / temperature, n, weights) >= 1)) return;

  float* times = scratch<struct Times>(count);
  std::fill_n(times, count, INFINITY);
  times[0] = -std::log(uniform(key, likeliest));
  float slowest = times[count - 1];
  for (int token = 0; token < n; ++token) {
    const float u = uniform(key, token);
    if (1 - u >= slowest * weights[token] || token == likeliest) continue;
    const float time = -std::log(u) / weights[token];
    if (!(time < slowest) || logits[token] == -INFINITY) continue;
    int place = count - 1;
    for (; place > 0 && time < times[place - 1]; --place) {
      times[place] = times[place - 1], winners[place] = winners[place - 1];
    }
    times[place] = time, winners[place] = token;
    slowest = times[count - 1];
  }
}

}  // namespace

mx::array race(std::shared_ptr<Backend> backend, const mx::array& logits,
               std::vector<uint64_t> keys, float temperature, int count) {
  const int rows = keys.size();
  require_matrix("the logits", logits, rows, -1);
  require(temperature > 0 && count > 0, "a race needs a temperature and a count above 0");
  const int n = logits.shape(1);
  return launch("Race", {rows, count}, mx::int32, {logits}, [=](const Inputs& in, void* out) {
    backend->pool.run(rows, [&](size_t row) {
      rank(backend->isa, in.floats(0) + row * n, n, keys[row], temperature, count,
           static_cast<int32_t*>(out) + row * count);
    });
  });
}

mx::array sample(std::shared_ptr<Backend> backend, const mx::array& logits,
                 std::vector<uint64_t> keys, Filters filters) {
  const int rows = keys.size();
  require_matrix("the logits", logits, rows, -1);
  const int n = logits.shape(1);
  return launch("Sample", {rows}, mx::int32, {logits}, [=](const Inputs& in, void* out) {
    backend->pool.run(rows, [&](size_t row) {
      static_cast<int32_t*>(out)[row] =
          draw(backend->isa, in.floats(0) + row * n, n, keys[row], filters);
    });
  });
}

mx::array penalise(std::shared_ptr<Backend> backend, const mx::array& logits,
                   std::vector<int32_t> tokens, const mx::array& draft, float repetition,
                   float presence, float frequency, int prompt_length) {
  require_matrix("the logits", logits, -1, -1);
  require_vector("the draft", draft, mx::int32, draft.size());
  const int rows = logits.shape(0), n = logits.shape(1), known = tokens.size();
  const int length = known + draft.size();
  auto work = [=, tokens = std::move(tokens)](const Inputs& in, void* out) {
    backend->pool.run(rows, [&](size_t row) {
      const float* x = in.floats(0) + row * n;
      float* y = static_cast<float*>(out) + row * n;
      int* uses = scratch<struct Uses, int>(n);  // by the output; only the text's tokens are set
      auto for_each_token = [&](int first, auto visit) {
        for (int at = first; at < length - (rows - 1 - int(row)); ++at) {
          const int id = at < known ? tokens[at] : static_cast<const int*>(in.data[1])[at - known];
          if (id >= 0 && id < n) visit(id);
        }
      };
      std::copy_n(x, n, y);
      for_each_token(0, [&](int id) { uses[id] = 0; });
      for_each_token(std::clamp(prompt_length, 0, known), [&](int id) { ++uses[id]; });
      for_each_token(0, [&](int id) {
        const float scaled = x[id] < 0 ? x[id] * repetition : x[id] / repetition;
        y[id] = uses[id] ? scaled - (frequency * uses[id] + presence) : scaled;
      });
    });
  };
  return launch("Penalise", logits.shape(), mx::float32, {logits, draft}, work);
}

mx::array probs(std::shared_ptr<Backend> backend, const mx::array& logits, Filters filters) {
  require_matrix("the logits", logits, -1, -1);
  require(filters.temperature > 0, "a distribution needs a temperature above 0");
  const int rows = logits.shape(0), n = logits.shape(1);
  return launch("Probs", logits.shape(), mx::float32, {logits}, [=](const Inputs& in, void* out) {
    backend->pool.run(rows, [&](size_t row) {
      const float* x = in.floats(0) + row * n;
      float* p = static_cast<float*>(out) + row * n;
      const Isa& isa = backend->isa;
      const int best = isa.argmax(x, n);
      const float top = x[best], total = isa.exp_shifted(x, top, 1 / filters.temperature, n, p);
      // As in `draw`, a row with NaNs keeps only its best token.
      const float floor = total >= 1 ? cutoff(isa, x, top, p, n, total, filters) : INFINITY;
      for (int i = 0; i < n; ++i) p[i] = x[i] - top >= floor ? p[i] : 0;
      p[best] = 1;
      const float inverse = 1 / std::reduce(p, p + n, 0.0);
      for (int i = 0; i < n; ++i) p[i] *= inverse;
    });
  });
}

}  // namespace specdec
