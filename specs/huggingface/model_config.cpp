#include "specs/huggingface/model_config.h"

#include <algorithm>
#include <array>
#include <utility>

#include "specs/huggingface/families.h"
#include "support/error.h"

namespace kernelgen {
namespace model {
namespace {

// A model that keeps its language model under "text_config". Only these are known to leave its attention over text as
// it is: PaliGemma, for one, does not.
struct Wrapper {
  std::string_view name;
  std::string_view usual_text_type;
};

constexpr std::array kWrappers = {Wrapper{"gemma3", "gemma3_text"}, Wrapper{"kimi_k25", "deepseek_v3"},
                                  Wrapper{"llava", "llama"}, Wrapper{"mistral3", "mistral"}};

JsonValue parse_config(std::string_view bytes, std::string_view origin) {
  JsonValue config = JsonValue::parse(bytes, origin, Dialect::kPython);
  if (!config.is_object()) refuse("{}: a model's config must be a JSON object", origin);
  return config;
}

[[noreturn]] void refuse_type(const JsonValue& config) {
  std::vector<std::string_view> known;
  for (const ModelType& type : model_types()) known.push_back(type.name);
  if (!config.is_member()) {
    for (const Wrapper& wrapper : kWrappers) known.push_back(wrapper.name);
  }
  std::ranges::sort(known);
  config["model_type"].refuse_value("a known model type: " + joined(known));
}

const Wrapper* wrapper_of(const JsonValue& config) {
  const auto wrapper = std::ranges::find(kWrappers, config["model_type"].text(""), &Wrapper::name);
  return wrapper == kWrappers.end() ? nullptr : &*wrapper;
}

const ModelType& type_of(const JsonValue& config, std::string_view fallback) {
  const std::span<const ModelType> types = model_types();
  const auto type = std::ranges::find(types, config["model_type"].text(fallback), &ModelType::name);
  if (type == types.end()) refuse_type(config);
  return *type;
}

void refuse_missing_features(const JsonValue& config) {
  if (!config["is_causal"].boolean(true) && !is_block_drafter(config)) {
    refuse_feature(config["is_causal"], "bidirectional attention");
  }
  if (config["use_bidirectional_attention"].boolean(false)) {
    refuse_feature(config["use_bidirectional_attention"], "bidirectional attention");
  }
  if (config["add_cross_attention"].boolean(false)) refuse_feature(config["add_cross_attention"], "cross-attention");
  refuse_if_set(config["per_layer_config"], "layers with sizes of their own");
  refuse_if_set(config["dual_chunk_attention_config"], "dual chunk attention");
}

bool wants_fp8_too(const JsonValue& whole, const ModelOptions& options) {
  if (options.kv_dtype && lower_case(*options.kv_dtype) != "auto") return false;
  return declares_fp8_cache(whole) ||
         (!options.quantization.empty() && declares_fp8_cache(parse_config(options.quantization, kQuantizationFile)));
}

// Both lists have the same stems in the same order.
void add_differing(std::vector<ModelSpec>& specs, const std::vector<ModelSpec>& others, std::string_view suffix) {
  for (std::size_t index = 0; index < others.size(); ++index) {
    if (others[index].json == specs[index].json) continue;
    specs.push_back({formatted("{}-{}", others[index].stem, suffix), others[index].json});
  }
}

}  // namespace
}  // namespace model

std::vector<ModelSpec> specs_for_model(std::string_view config_bytes, std::string_view origin,
                                       const ModelOptions& options) {
  using namespace model;
  const JsonValue whole = parse_config(config_bytes, origin);
  const Wrapper* wrapper = wrapper_of(whole);
  const bool nested = wrapper != nullptr || (!is_set(whole["model_type"]) && is_set(whole["text_config"]));
  if (nested && !is_set(whole["text_config"])) whole["text_config"].refuse_value("an object");
  const JsonValue text = nested ? object_of(whole["text_config"]) : whole;
  const ModelType& type = type_of(text, wrapper != nullptr ? wrapper->usual_text_type : "");
  refuse_missing_features(text);
  const bool is_drafter = is_block_drafter(text);
  if (!is_drafter && is_block_drafter(whole)) refuse_feature(whole["text_config"], "a block drafter in a wrapper");

  const auto derive = [&](const ModelOptions& chosen) {
    SpecList specs(type.family, is_set(whole["dtype"]) || is_set(whole["torch_dtype"]) ? whole : text, chosen);
    (is_drafter ? derive_block_drafter : type.derive)(text, specs);
    specs.add_untyped("kv-copy-pages", "sequence cache's tables", "kv_copy_pages", {{"page_bytes", kTableLineBytes}});
    specs.add_untyped("kv-pack", "sequence cache's transfers", "kv_pack", {});
    return std::move(specs).take();
  };
  std::vector<ModelSpec> specs = derive(options);
  // Some engines follow such a checkpoint and others keep 16 bits, so it gets the specs of both.
  if (wants_fp8_too(whole, options)) {
    ModelOptions fp8 = options;
    fp8.kv_dtype = "fp8";
    add_differing(specs, derive(fp8), "fp8");
  }
  return specs;
}

}  // namespace kernelgen
