// A Llama prefill on libmlx that dumps its cache for cacheoracle: the worked example of a port.
// It walks the plan that the gate hands it. --defect plants one of the faults that real ports have had.
#include <algorithm>
#include <filesystem>
#include <iostream>

#include "cacheoracle.h"
#include "json.h"
#include "mlx/mlx.h"

namespace mx = mlx::core;
using mx::array;

const std::map<std::string, std::string> kDefects = {
    {"rope-base", "the RoPE base is 10000, whatever the config says"},
    {"rope-scale", "positions are halved"},
    {"rope-pairing", "neighbouring dims are rotated together, not the two halves"},
    {"rope-offset", "positions start at 1"},
    {"rope-missing", "keys are cached before RoPE"},
    {"chunk-reset", "positions restart with each prefill step"},
    {"causal-leak", "attention has no mask"},
    {"double-bos", "the first token is fed twice"},
    {"kv-swap", "keys and values are dumped under each other's names"},
    {"stride-ignored", "the dump reads the cache as if it had no spare rows"},
    {"wrong-offset", "the recorded offset is one short"},
};

// MLX 0.32 gained a window argument before the mask in a patch release.
template <typename Array>
array attention(const Array& q, const Array& k, const Array& v, float scale, const std::string& mask) {
  if constexpr (requires { mx::fast::scaled_dot_product_attention(q, k, v, scale, -1, mask); })
    return mx::fast::scaled_dot_product_attention(q, k, v, scale, -1, mask);
  else
    return mx::fast::scaled_dot_product_attention(q, k, v, scale, mask);
}

class Llama {
 public:
  Llama(const std::string& folder, std::string defect) : config_(folder + "/config.json"), defect_(std::move(defect)) {
    if (config_.text("model_type") != "llama") throw std::runtime_error("only the model type llama is implemented");
    for (const char* key : {"rope_scaling", "quantization", "sliding_window"})
      if (config_.has(key)) throw std::runtime_error(std::string(key) + " is not implemented");
    for (const char* key : {"attention_bias", "mlp_bias"})
      if (config_.flag(key)) throw std::runtime_error(std::string(key) + " is not implemented");
    for (const auto& file : std::filesystem::directory_iterator(folder))
      if (file.path().extension() == ".safetensors") weights_.merge(mx::load_safetensors(file.path()).first);
    heads_ = config_.number("num_attention_heads");
    kv_heads_ = config_.number("num_key_value_heads", heads_);
    dim_ = config_.number("head_dim", config_.number("hidden_size") / heads_);
  }

  // Runs the prompt in steps of these lengths, and returns the last row's hidden state.
  array prefill(const std::vector<int>& tokens, const std::vector<int>& steps) {
    const array& embedding = weight("model.embed_tokens");
    const int capacity = (tokens.size() / 256 + 1) * 256;
    const array empty = mx::zeros({1, kv_heads_, capacity, dim_}, embedding.dtype());
    keys_.assign(config_.number("num_hidden_layers"), empty);
    values_ = keys_;
    array h = empty;
    for (int step : steps) {
      if (step < 1 || offset_ + step > std::ssize(tokens)) throw std::runtime_error("the steps exceed the tokens");
      h = mx::take(embedding, array(tokens.begin() + offset_, {1, step}), 0);
      for (size_t layer = 0; layer < keys_.size(); layer++) h = block(h, layer);
      h = norm(h, "model.norm");
      offset_ += step;
    }
    return h;
  }

  array logits(const array& hidden) const {
    return linear(hidden, weights_.contains("lm_head.weight") && !config_.flag("tie_word_embeddings")
                              ? "lm_head" : "model.embed_tokens");
  }

  void dump_cache(cacheoracle_writer* writer) const {
    for (size_t layer = 0; layer < keys_.size(); layer++) {
      const std::string prefix = "layers." + std::to_string(layer) + ".";
      const bool swapped = defect_ == "kv-swap";
      dump_rows(writer, prefix + "keys", (swapped ? values_ : keys_)[layer], 2, 0, offset_);
      dump_rows(writer, prefix + "values", (swapped ? keys_ : values_)[layer], 2, 0, offset_);
      cacheoracle_state(writer, (prefix + "offset").c_str(), offset_ - (defect_ == "wrong-offset"));
    }
  }

  // Hands the writer the whole buffer and its strides, so that no operation of MLX touches the bits on their way out.
  void dump_rows(cacheoracle_writer* writer, const std::string& name, array whole, int axis, int start, int stop) const {
    whole.eval();
    std::vector<int64_t> shape(whole.shape().begin(), whole.shape().end());
    std::vector<int64_t> strides(whole.strides().begin(), whole.strides().end());
    shape[axis] = stop - start;
    if (defect_ == "stride-ignored" && axis == 2) strides[1] = stop * dim_;
    const auto dtype = whole.dtype() == mx::bfloat16  ? CACHEORACLE_BF16
                       : whole.dtype() == mx::float16 ? CACHEORACLE_F16
                                                      : CACHEORACLE_F32;
    cacheoracle_strided(writer, name.c_str(), dtype, whole.ndim(), shape.data(), strides.data(), start * strides[axis],
                        whole.data<char>(), whole.data_size() * whole.itemsize());
  }

 private:
  array block(const array& x, int layer) {
    const std::string name = "model.layers." + std::to_string(layer) + ".";
    const array h = x + attend(norm(x, name + "input_layernorm"), name + "self_attn.", layer);
    const array normed = norm(h, name + "post_attention_layernorm");
    const array gate = linear(normed, name + "mlp.gate_proj");
    return h + linear(gate * mx::sigmoid(gate) * linear(normed, name + "mlp.up_proj"), name + "mlp.down_proj");
  }

  array attend(const array& x, const std::string& name, int layer) {
    const int length = x.shape(1), end = offset_ + length;
    auto heads = [&](const char* projection) {
      return mx::transpose(mx::reshape(linear(x, name + projection), {1, length, -1, dim_}), {0, 2, 1, 3});
    };
    auto append = [&](array& cache, const array& rows) {
      cache = mx::slice_update(cache, rows, mx::Shape{0, 0, offset_, 0}, mx::Shape{1, kv_heads_, end, dim_});
      return mx::slice(cache, mx::Shape{0, 0, 0, 0}, mx::Shape{1, kv_heads_, end, dim_});
    };
    const array keys = append(keys_[layer], defect_ == "rope-missing" ? heads("k_proj") : rope(heads("k_proj")));
    const array values = append(values_[layer], heads("v_proj"));
    const bool masked = length > 1 && defect_ != "causal-leak";
    const array out = attention(rope(heads("q_proj")), keys, values, std::pow(dim_, -0.5), masked ? "causal" : "");
    return linear(mx::reshape(mx::transpose(out, {0, 2, 1, 3}), {1, length, -1}), name + "o_proj");
  }

  array rope(const array& x) const {
    const bool neighbours = config_.flag("rope_traditional") != (defect_ == "rope-pairing");
    const float base = defect_ == "rope-base" ? 10000 : config_.number("rope_theta", 10000);
    const int position = defect_ == "chunk-reset" ? 0 : offset_ + (defect_ == "rope-offset");
    return mx::fast::rope(x, dim_, neighbours, base, defect_ == "rope-scale" ? 0.5f : 1.0f, position);
  }

  array linear(const array& x, const std::string& name) const { return mx::matmul(x, mx::transpose(weight(name))); }

  array norm(const array& x, const std::string& name) const {
    return mx::fast::rms_norm(x, weight(name), config_.number("rms_norm_eps"));
  }

  const array& weight(const std::string& name) const {
    const auto found = weights_.find(name + ".weight");
    if (found == weights_.end()) throw std::runtime_error("the model has no " + name + ".weight");
    return found->second;
  }

  JsonFields config_;
  std::string defect_;
  std::unordered_map<std::string, array> weights_;
  std::vector<array> keys_, values_;  // [1, kv_head, capacity, dim]; the rows from offset_ on are spare
  int heads_, kv_heads_, dim_, offset_ = 0;
};

void run(const std::string& model, const JsonFields& plan, const std::string& out, const std::string& defect) {
  std::vector<int> tokens = plan.integers("tokens"), steps = plan.integers("prefill_steps");
  if (tokens.empty() || steps.empty()) throw std::runtime_error("the plan has no tokens or no prefill steps");
  if (defect == "double-bos") {
    tokens.insert(tokens.begin(), tokens[0]);
    steps[0]++;
  }
  Llama llama(model, defect);
  const array hidden = llama.prefill(tokens, steps);
  array logits = llama.logits(hidden);
  logits.eval();

  cacheoracle_writer writer;
  cacheoracle_open(&writer, out.c_str());
  cacheoracle_tokens(&writer, tokens.data(), tokens.size());
  cacheoracle_stage(&writer, "cold-prefill");
  llama.dump_cache(&writer);
  llama.dump_rows(&writer, "hidden", hidden, 1, steps.back() - 1, steps.back());
  llama.dump_rows(&writer, "logits", logits, 1, steps.back() - 1, steps.back());
  if (cacheoracle_close(&writer)) throw std::runtime_error(writer.error);
}

int main(int count, char** values) {
  const std::vector<std::string> arguments(values + 1, values + count);
  const bool planted = arguments.size() == 5 && arguments[3] == "--defect" && kDefects.contains(arguments[4]);
  if (arguments.size() != 3 && !planted) {
    std::cerr << "Usage: llama-prefill MODEL_FOLDER PLAN OUT_FOLDER [--defect NAME]\n\nDefects:\n";
    for (const auto& [name, effect] : kDefects) std::cerr << "  " << name << ": " << effect << "\n";
    return 2;
  }
  try {
    run(arguments[0], JsonFields(arguments[1]), arguments[2], planted ? arguments[4] : "");
  } catch (const std::exception& error) {
    std::cerr << "Error: " << error.what() << "\n";
    return 1;
  }
}
