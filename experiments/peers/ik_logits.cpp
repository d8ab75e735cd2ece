// Writes ik_llama.cpp's logits for some tokens, as float32: ik_logits MODEL THREADS OUT TOKEN...
// Its own programs give log-probabilities only in 16 bits, and only for text that they cut up.
#include <fstream>
#include <string>
#include <vector>

#include "llama.h"

int main(int count, char** words) {
  std::vector<llama_token> tokens;
  for (int i = 4; i < count; ++i) tokens.push_back(std::stoi(words[i]));

  llama_backend_init();
  llama_model_params loading = llama_model_default_params();
  loading.repack_tensors = true;
  loading.use_mmap = false;
  llama_model* model = llama_model_load_from_file(words[1], loading);
  if (!model) return 1;
  llama_context_params options = llama_context_default_params();
  options.n_threads = options.n_threads_batch = std::stoi(words[2]);
  options.n_ctx = options.n_batch;
  options.logits_all = true;
  llama_context* context = llama_init_from_model(model, options);
  if (!context || llama_decode(context, llama_batch_get_one(tokens.data(), tokens.size(), 0, 0))) {
    return 1;
  }
  std::ofstream out(words[3], std::ios::binary);
  out.write(reinterpret_cast<const char*>(llama_get_logits(context)),
            sizeof(float) * tokens.size() * llama_n_vocab(model));
  return !out.flush();
}
