#include "specs/huggingface/model_config.h"

#include <map>
#include <nlohmann/json.hpp>
#include <random>
#include <set>

#include "specs/spec.h"
#include "support/files.h"
#include "tests/support/helpers.h"

namespace kernelgen {
namespace {

using nlohmann::json;
using testing::AllOf;
using testing::HasSubstr;
using testing::StartsWith;
using Canonical = std::map<std::string, std::string>;  // by stem

std::filesystem::path source(const std::string& path) { return std::filesystem::path(KERNELGEN_SOURCE_DIR) / path; }

// A model's config, with the members in `changes` put in, and without the field `removed`.
std::string config(std::string_view model, std::string_view changes = "", const char* removed = "") {
  json fields = json::parse(read_file(source(formatted("tests/specs/configs/{}.json", model))));
  fields.update(json::parse(formatted("{{{}}}", changes)), /*merge_objects=*/true);
  fields.erase(removed);
  return fields.dump();
}

Canonical derived(std::string_view bytes, const ModelOptions& options = {}) {
  Canonical specs;
  for (const ModelSpec& spec : specs_for_model(bytes, "config.json", options)) {
    const Spec parsed = parse_spec(spec.json);
    EXPECT_NE(parsed.name, "");
    EXPECT_EQ(spec.stem.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789.-"), std::string::npos) << spec.stem;
    EXPECT_TRUE(specs.emplace(spec.stem, parsed.canonical).second) << spec.stem;
  }
  return specs;
}

std::string stems(std::string_view bytes) {
  std::vector<std::string> names;
  for (const ModelSpec& spec : specs_for_model(bytes, "config.json", {})) names.push_back(spec.stem);
  return joined(names, " ");
}

std::string refusal(std::string_view bytes, const ModelOptions& options = {}) {
  return error_message(ErrorKind::kBadInput, [&] { derived(bytes, options); });
}

// A null in `members` means that the spec lacks the field.
void expect_fields(const Canonical& specs, const std::string& stem, std::string_view members) {
  ASSERT_TRUE(specs.contains(stem)) << stem;
  const json actual = json::parse(specs.at(stem));
  const json expected = json::parse(formatted("{{{}}}", members));
  for (const auto& [name, value] : expected.items())
    EXPECT_EQ(actual.value(name, json()), value) << stem << " " << name;
}

TEST(ModelConfig, GivesEachModelItsSpecs) {
  const std::tuple<const char*, const char*, std::vector<const char*>> models[] = {
      {"llama3-8b", "llama", {"attention", "append", "append-rope"}},
      {"mistral-7b-v0.1", "mistral", {"attention-window", "append", "append-rope"}},
      {"qwen2.5-7b", "qwen2", {"attention", "append", "append-rope"}},
      {"qwen3-4b", "qwen3", {"attention", "append", "append-rope"}},
      {"qwen3-next", "qwen3-next", {"attention", "append", "append-rope", "gdn"}},
      {"gemma2-2b", "gemma2", {"attention", "attention-window", "append", "append-rope"}},
      {"gemma3-4b", "gemma3", {"attention", "attention-window", "append", "append-rope"}},
      {"gpt-oss-20b", "gpt-oss", {"attention", "attention-window", "append", "append-rope"}},
      {"phi3-mini", "phi3", {"attention-window", "append", "append-rope"}},
      {"gpt2", "gpt2", {"attention", "append"}},
      {"deepseek-v3", "deepseek-v3", {"mla", "mla-append"}},
      {"deepseek-v3.2", "deepseek-v3.2", {"mla", "mla-append", "index", "index-append"}},
      {"glm-5", "glm-5", {"mla", "mla-append", "index", "index-append"}},
      {"kimi-linear", "kimi-linear", {"mla", "mla-append", "kda"}},
  };
  for (const auto& [model, family, roles] : models) {
    std::string expected;
    for (const char* role : roles) expected += formatted("{}-{} ", family, role);
    EXPECT_EQ(stems(config(model)), formatted("{0}{1}-kv-copy-pages {1}-kv-pack", expected, family));
  }
  expect_fields(derived(config("gpt2")), "gpt2-kv-copy-pages", R"("op": "kv_copy_pages", "page_bytes": 64)");
}

TEST(ModelConfig, AgreesWithTheReadySpecs) {
  const auto expect_ready = [](const Canonical& specs, const char* stem, const char* ready) {
    EXPECT_EQ(specs.at(stem), read_spec(source(formatted("specs/models/{}.json", ready))).canonical) << ready;
  };
  const std::array<const char*, 3> pairs[] = {
      {"llama3-8b", "llama-attention", "llama3-8b"},
      {"llama3-8b", "llama-append-rope", "llama3-8b-append"},
      {"mistral-7b-v0.1", "mistral-attention-window", "mistral-7b-v0.1"},
      {"qwen2.5-7b", "qwen2-attention", "qwen2.5-7b"},
      {"qwen3-next", "qwen3-next-attention", "qwen3-next-attention"},
      {"qwen3-next", "qwen3-next-gdn", "qwen3-next-gdn"},
      {"gemma2-2b", "gemma2-attention", "gemma2-2b"},
      {"gemma2-2b", "gemma2-attention-window", "gemma2-2b-window"},
      {"gpt-oss-20b", "gpt-oss-attention", "gpt-oss"},
      {"gpt-oss-20b", "gpt-oss-attention-window", "gpt-oss-window"},
      {"gpt2", "gpt2-attention", "gpt2"},
      {"deepseek-v3", "deepseek-v3-mla", "deepseek-v3-mla"},
      {"glm-5", "glm-5-mla", "glm-5-mla"},
      {"glm-5", "glm-5-index", "glm-5-index"},
      {"glm-5", "glm-5-index-append", "deepseek-v3.2-index-append"},
      {"kimi-linear", "kimi-linear-mla", "kimi-linear-mla"},
      {"kimi-linear", "kimi-linear-kda", "kimi-linear-kda"},
  };
  for (const auto& [model, stem, ready] : pairs) expect_ready(derived(config(model)), stem, ready);
  expect_ready(derived(config("llama3-8b"), {.kv_dtype = "fp8"}), "llama-attention", "llama3-8b-fp8");
  const Canonical sparse = derived(config("deepseek-v3.2"), {.kv_dtype = "fp8_block"});
  for (const char* stem :
       {"deepseek-v3.2-mla", "deepseek-v3.2-mla-append", "deepseek-v3.2-index", "deepseek-v3.2-index-append"}) {
    expect_ready(sparse, stem, stem);
  }
}

TEST(ModelConfig, ReadsHeadSizesAndRotations) {
  expect_fields(derived(config("llama3-8b")), "llama-append", R"("num_kv_heads": 8, "head_dim": 128, "rope": null)");
  expect_fields(derived(config("qwen3-4b", "", "head_dim")), "qwen3-attention", R"("head_dim": 128)");
  expect_fields(derived(config("mistral-7b-v0.1", R"("hidden_size": 5120, "head_dim": 128)")), "mistral-append",
                R"("head_dim": 128)");
  expect_fields(derived(config("phi3-mini")), "phi3-append-rope", R"("head_dim": 96, "rope_dim": 96, "rope": "half")");
  expect_fields(derived(config("phi3-mini", R"("head_dim": 128, "partial_rotary_factor": 0.75)")), "phi3-append-rope",
                R"("rope_dim": 96)");
  expect_fields(derived(config("qwen3-next", "", "partial_rotary_factor")), "qwen3-next-append-rope",
                R"("rope_dim": 64, "rope": "half")");
  expect_fields(derived(config("qwen3-next", R"("rope_parameters": {"partial_rotary_factor": 0.5})")),
                "qwen3-next-append-rope", R"("rope_dim": 128)");
}

TEST(ModelConfig, AnAbsentFieldTakesItsDefaultAndNullMeansNone) {
  expect_fields(derived(config("llama3-8b", "", "num_key_value_heads")), "llama-attention", R"("num_kv_heads": 32)");
  expect_fields(derived(config("mistral-7b-v0.1", "", "num_key_value_heads")), "mistral-append",
                R"("num_kv_heads": 8)");
  expect_fields(derived(config("mistral-7b-v0.1", R"("num_key_value_heads": null)", "sliding_window")),
                "mistral-attention-window", R"("num_kv_heads": 32, "sliding_window": 4096)");
  expect_fields(derived(config("mistral-7b-v0.1", R"("sliding_window": null)")), "mistral-attention",
                R"("sliding_window": null)");
  expect_fields(derived(config("gemma2-2b", "", "attn_logit_softcapping")), "gemma2-attention", R"("softcap": 50)");
  expect_fields(derived(config("gemma2-2b", R"("attn_logit_softcapping": null)")), "gemma2-attention",
                R"("softcap": null)");
}

TEST(ModelConfig, ReadsANestedLanguageModel) {
  expect_fields(derived(config("gemma3-4b")), "gemma3-attention-window",
                R"("num_heads": 8, "num_kv_heads": 4, "head_dim": 256, "scale": 0.0625, "sliding_window": 1024,
                   "softcap": null)");
  expect_fields(derived(R"({"model_type": "llava", "text_config": {"torch_dtype": "float16", "vocab_size": 32064}})"),
                "llama-attention", R"("dtype": "fp16", "num_heads": 32, "num_kv_heads": 32, "head_dim": 128)");
  const auto wrapped = [](const char* type, const std::string& text) {
    return derived(formatted(R"({{"model_type": {}, "text_config": {}}})", type, text));
  };
  const std::string mistral = config("mistral-7b-v0.1");
  EXPECT_EQ(wrapped(R"("mistral3")", mistral), derived(mistral));
  EXPECT_EQ(wrapped("null", mistral), derived(mistral));
  EXPECT_EQ(wrapped(R"("kimi_k25")", config("deepseek-v3", R"("model_type": "kimi_k2")")).at("kimi-k2-mla"),
            derived(config("deepseek-v3")).at("deepseek-v3-mla"));
}

TEST(ModelConfig, FindsWhichKindsOfLayerAModelHas) {
  const std::array<const char*, 3> cases[] = {
      {"qwen2.5-7b", R"("max_window_layers": 0)", "full"},
      {"qwen2.5-7b", R"("use_sliding_window": true)", "full"},
      {"qwen2.5-7b", R"("use_sliding_window": true, "max_window_layers": 27)", "full window"},
      {"qwen2.5-7b", R"("use_sliding_window": true, "max_window_layers": 0)", "window"},
      {"qwen2.5-7b", R"("model_type": "qwen2_moe", "use_sliding_window": true)", "full window"},
      {"qwen2.5-7b", R"("model_type": "qwen2_moe", "use_sliding_window": true, "max_window_layers": 0)", "full"},
      {"qwen2.5-7b", R"("model_type": "qwen3_moe", "use_sliding_window": true)", "window"},
      {"qwen2.5-7b", R"("model_type": "qwen3_moe")", "full"},
      {"llama3-8b", R"("model_type": "mixtral")", "full"},
      {"mistral-7b-v0.1", R"("num_hidden_layers": 2, "layer_types": ["full_attention", "sliding_attention"])",
       "full window"},
      {"gemma2-2b", R"("num_hidden_layers": 1)", "window"},
      {"gemma3-4b", R"("text_config": {"num_hidden_layers": 5})", "window"},
      {"gemma3-4b", R"("text_config": {"num_hidden_layers": 6})", "full window"},
      {"gemma3-4b", R"("text_config": {"sliding_window_pattern": 1})", "full"},
      {"gpt-oss-20b", R"("num_hidden_layers": 1, "layer_types": ["full_attention"])", "full"},
      {"qwen3-next", R"("num_hidden_layers": 3)", "linear"},
      {"qwen3-next", R"("full_attention_interval": 1)", "full"},
      {"kimi-linear", R"("num_hidden_layers": 3)", "linear"},
      {"kimi-linear", R"("num_hidden_layers": 4)", "full linear"},
  };
  for (const auto& [model, changes, expected] : cases) {
    std::set<std::string> kinds;
    for (const auto& [stem, spec] : derived(config(model, changes))) {
      if (stem.ends_with("-attention") || stem.ends_with("-mla")) kinds.insert("full");
      if (stem.ends_with("-window")) kinds.insert("window");
      if (stem.ends_with("-gdn") || stem.ends_with("-kda")) kinds.insert("linear");
    }
    EXPECT_EQ(joined(kinds, " "), expected) << model << " " << changes;
  }
}

TEST(ModelConfig, GivesEachModelItsScale) {
  const std::tuple<const char*, const char*, const char*, float> cases[] = {
      {"gemma2-2b", R"("head_dim": 128, "query_pre_attn_scalar": 144)", "gemma2-attention", 1.0F / 12},
      {"gemma3-4b", R"("text_config": {"query_pre_attn_scalar": 168})", "gemma3-attention", 0.077151675F},
      {"qwen3-4b", R"("rope_scaling": {"rope_type": "yarn", "factor": 4})", "qwen3-attention", 0.088388348F},
      {"deepseek-v3", R"("rope_scaling": null)", "deepseek-v3-mla", 0.072168784F},
      {"deepseek-v3", R"("rope_scaling": {"mscale_all_dim": 0})", "deepseek-v3-mla", 0.072168784F},
      {"deepseek-v3", R"("rope_scaling": {"factor": 0.5})", "deepseek-v3-mla", 0.072168784F},
      {"deepseek-v3", R"("rope_scaling": {"mscale_all_dim": 0.707})", "deepseek-v3-mla", 0.11472139F},
      {"glm-5", R"("rope_parameters": {"rope_type": "yarn", "factor": 40, "mscale_all_dim": 1})", "glm-5-mla",
       0.11711589F},
      {"gpt2", R"("scale_attn_weights": false)", "gpt2-attention", 1},
      {"gpt2", R"("scale_attn_by_inverse_layer_idx": true)", "gpt2-attention-layer-0", 0.125F},
      {"gpt2", R"("scale_attn_by_inverse_layer_idx": true)", "gpt2-attention-layer-11", 0.125F / 12},
  };
  for (const auto& [model, changes, stem, scale] : cases) {
    EXPECT_FLOAT_EQ(json::parse(derived(config(model, changes)).at(stem))["scale"].get<float>(), scale) << changes;
  }
}

TEST(ModelConfig, ReadsTheSizesOfLinearLayers) {
  expect_fields(derived(config("qwen3-next", R"("linear_key_head_dim": 64, "linear_conv_kernel_dim": 3)")),
                "qwen3-next-gdn", R"("head_dim": 64, "v_head_dim": 128, "conv_width": 3)");
  constexpr std::string_view kExpected = R"("num_heads": 8, "head_dim": 64, "conv_width": 2)";
  expect_fields(
      derived(config("kimi-linear",
                     R"("linear_attn_config": {"num_heads": 8, "head_dim": 64, "short_conv_kernel_size": 2})")),
      "kimi-linear-kda", kExpected);
  expect_fields(
      derived(config("kimi-linear", R"("linear_num_heads": 8, "linear_head_dim": 64, "linear_conv_kernel_dim": 2)",
                     "linear_attn_config")),
      "kimi-linear-kda", kExpected);
}

TEST(ModelConfig, ShardsHeadsButNotTheIndexers) {
  const auto sharded = [](const char* model, int gpus) { return derived(config(model), {.tensor_parallel = gpus}); };
  expect_fields(sharded("llama3-8b", 4), "llama-attention", R"("num_heads": 8, "num_kv_heads": 2, "head_dim": 128)");
  expect_fields(sharded("llama3-8b", 16), "llama-append-rope", R"("num_heads": 2, "num_kv_heads": 1)");
  expect_fields(sharded("gpt2", 3), "gpt2-attention", R"("num_heads": 4, "num_kv_heads": 4, "head_dim": 64)");
  expect_fields(sharded("qwen3-next", 4), "qwen3-next-gdn", R"("num_heads": 4, "num_v_heads": 8)");
  expect_fields(sharded("kimi-linear", 4), "kimi-linear-kda", R"("num_heads": 8, "num_v_heads": 8)");
  expect_fields(sharded("deepseek-v3.2", 8), "deepseek-v3.2-mla", R"("num_heads": 16)");
  expect_fields(sharded("deepseek-v3.2", 8), "deepseek-v3.2-index", R"("num_heads": 64)");
}

TEST(ModelConfig, ChoosesTypesAndPages) {
  expect_fields(derived(config("llama3-8b", R"("dtype": "float16")")), "llama-append", R"("dtype": "fp16")");
  expect_fields(derived(config("llama3-8b", R"("torch_dtype": "float64")"), {.dtype = "torch.float16"}), "llama-append",
                R"("dtype": "fp16")");
  const Canonical sparse = derived(config("glm-5"), {.page_size = 32, .kv_dtype = "FP8"});
  expect_fields(sparse, "glm-5-mla-append", R"("page_size": 32, "kv_dtype": "fp8_block")");
  expect_fields(sparse, "glm-5-index", R"("page_size": 32)");
  const std::string llama = config("llama3-8b");
  EXPECT_EQ(derived(llama, {.kv_dtype = "auto", .dtype = "auto"}), derived(llama));
  EXPECT_EQ(derived(llama, {.kv_dtype = "bfloat16"}), derived(llama));
}

TEST(ModelConfig, ABlockDrafterIsNotCausal) {
  for (const char* sign :
       {R"("dflash_config": {"mask_token_id": 7})", R"("dflash_config": {})", R"("dspark_config": {"rank": 8})",
        R"("architectures": ["DFlashDraftModel"])", R"("architectures": ["Qwen3DSparkModel"], "is_causal": false)"}) {
    const Canonical specs = derived(config("qwen3-4b", sign));
    expect_fields(specs, "qwen3-attention", R"("causal": false, "num_heads": 32, "num_kv_heads": 8, "head_dim": 128)");
    EXPECT_EQ(specs.at("qwen3-append-rope"), derived(config("qwen3-4b")).at("qwen3-append-rope"));
    expect_fields(derived(config("llama3-8b", sign)), "llama-attention", R"("causal": false, "head_dim": 128)");
  }
  expect_fields(derived(config("llama3-8b", R"("architectures": ["LlamaForCausalLMEagle3"], "dflash_config": null)")),
                "llama-attention", R"("causal": true)");
}

TEST(ModelConfig, ReadsABlockDraftersWindowsAndOverrides) {
  const auto drafter = [](const char* own, const char* kinds, const char* more = "") {
    return derived(config("qwen3-4b", formatted(R"("dflash_config": {{{}}}, "num_hidden_layers": 2, "layer_types": {},
                                                   "sliding_window": 2048 {})",
                                                own, kinds, more)));
  };
  constexpr const char* kMixed = R"(["sliding_attention", "full_attention"])";
  expect_fields(drafter("", kMixed), "qwen3-attention", R"("causal": false)");
  expect_fields(drafter("", kMixed), "qwen3-attention-window", R"("causal": true, "sliding_window": 2048)");
  expect_fields(drafter(R"("causal": false)", kMixed), "qwen3-attention-window", R"("causal": false)");
  expect_fields(drafter(R"("causal": true)", kMixed), "qwen3-attention", R"("causal": true)");
  expect_fields(drafter(R"("causal": true)", kMixed, R"(, "is_causal": false)"), "qwen3-attention-window",
                R"("causal": false)");
  const Canonical windowed = drafter(R"("use_swa": true, "swa_window_size": 64, "attention_sink_bias": true)", "null");
  expect_fields(windowed, "qwen3-attention-window", R"("causal": false, "sliding_window": 64, "sinks": true)");
  EXPECT_FALSE(windowed.contains("qwen3-attention"));
}

TEST(ModelConfig, ADeclaredFp8CacheAddsItsSpecs) {
  Canonical both = derived(config("llama3-8b"));
  const Canonical plain = both;
  const Canonical fp8 = derived(config("llama3-8b"), {.kv_dtype = "fp8"});
  for (const std::string stem : {"llama-attention", "llama-append", "llama-append-rope"}) {
    both[stem + "-fp8"] = fp8.at(stem);
  }
  const auto quantised = [](const char* settings) {
    return config("llama3-8b", formatted(R"("quantization_config": {})", settings));
  };
  for (const char* settings : {
           R"({"kv_cache_scheme": {"dynamic": false, "num_bits": 8, "type": "float"}})",
           R"({"kv_cache_scheme": "FP8"})",
           R"({"quant_method": "fp8", "kv_cache_scheme": "static"})",
           R"({"kv_cache_scheme": null, "kv_cache_quant_algo": "FP8"})",
           R"({"quantization": {"kv_cache_quant_algo": "FP8"}})",
           R"({"kv_cache_dtype": "fp8_e4m3"})",
           R"({"static_kv_dtype": "fp8"})",
           R"({"kv_cache_quant_config": {"*k_proj": {"output_tensors": {"dtype": "fp8_e4m3"}}}})",
           R"({"export": {"kv_cache_group": ["*k_proj"]},
               "layer_quant_config": {"*k_proj": {"output_tensors": {"dtype": "fp8_e4m3"}}}})",
       }) {
    EXPECT_EQ(derived(quantised(settings)), both) << settings;
  }
  for (const char* settings : {
           R"({"quant_method": "fp8", "activation_scheme": "static", "kv_cache_scheme": null})",
           R"({"kv_cache_scheme": {"num_bits": 8, "type": "int"}})",
           R"({"kv_cache_scheme": {"num_bits": 4, "type": "float"}})",
           R"({"kv_cache_scheme": {"num_bits": [4, 3], "type": "float"}, "kv_cache_dtype": 8})",
           R"({"quant_algo": "FP8", "kv_cache_quant_algo": "NVFP4"})",
           R"({"export": {"kv_cache_group": []},
               "layer_quant_config": {"*q_proj": {"output_tensors": {"dtype": "fp8_e4m3"}}}})",
           R"("left out")",
       }) {
    EXPECT_EQ(derived(quantised(settings)), plain) << settings;
  }
  EXPECT_EQ(derived(config("llama3-8b", R"("compression_config": {"kv_cache_scheme": "FP8"})")), both);
  EXPECT_EQ(derived(config("llama3-8b"), {.quantization = R"({"quantization": {"kv_cache_quant_algo": "FP8"}})"}),
            both);
  const std::string declared = quantised(R"({"kv_cache_scheme": "FP8"})");
  EXPECT_EQ(derived(declared, {.kv_dtype = "auto"}), both);
  EXPECT_EQ(derived(declared, {.kv_dtype = "bf16"}), plain);
  EXPECT_EQ(derived(declared, {.kv_dtype = "fp8"}), fp8);
}

TEST(ModelConfig, ADeclaredFp8CacheReachesWrappersAndMla) {
  const std::string declared = R"("quantization_config": {"kv_cache_scheme": "FP8"})";
  for (const std::string& changes : {declared, formatted(R"("text_config": {{{}}})", declared)}) {
    expect_fields(derived(config("gemma3-4b", changes)), "gemma3-attention-window-fp8", R"("kv_dtype": "fp8_e4m3")");
  }
  EXPECT_EQ(stems(config("glm-5", declared)), stems(config("glm-5")) + " glm-5-mla-fp8 glm-5-mla-append-fp8");
  expect_fields(derived(config("glm-5", declared)), "glm-5-mla-fp8", R"("kv_dtype": "fp8_block")");
}

TEST(ModelConfig, TakesAConfigAsPeopleSaveIt) {
  const std::string saved =
      "{ // mine\r\n\"model_type\": \"llama\", \"torch_dtype\": \"torch.BFloat16\", \"hidden_size\": 4096.0,\r\n"
      "\"num_attention_heads\": 32, \"num_key_value_heads\": 8,}";
  std::string utf16 = "\xFF\xFE";
  for (const char letter : saved) utf16 += {letter, '\0'};
  EXPECT_EQ(derived("\xEF\xBB\xBF" + saved), derived(config("llama3-8b")));
  EXPECT_EQ(derived(utf16), derived(config("llama3-8b")));
}

TEST(ModelConfig, NamesTheFieldThatItRefuses) {
  const std::array<const char*, 3> cases[] = {
      {"llama3-8b", R"("model_type": "mamba")",
       R"("mamba", but must be a known model type: deepseek_v3, deepseek_v32)"},
      {"gemma3-4b", R"("model_type": "paligemma")", R"("model_type" is "paligemma")"},
      {"gemma3-4b", R"("text_config": {"model_type": "t5"})", R"("text_config.model_type" is "t5")"},
      {"gemma3-4b", R"("text_config": null)", R"("text_config" is null, but must be an object)"},
      {"gemma3-4b", R"("text_config": {"head_dim": "256"})", R"("text_config.head_dim" is "256", but must be an int)"},
      {"gemma3-4b", R"("text_config": {"use_bidirectional_attention": true})", "bidirectional attention"},
      {"gemma3-4b", R"("text_config": {"attn_logit_softcapping": 50})", "a soft cap"},
      {"gemma2-2b", R"("query_pre_attn_scalar": 0)", R"("query_pre_attn_scalar" is 0, but must be a positive)"},
      {"gemma2-2b", R"("sliding_window": null)", R"(has window layers, but "sliding_window" is null)"},
      {"llama3-8b", R"("num_attention_heads": 0)", R"("num_attention_heads" is 0)"},
      {"llama3-8b", R"("num_key_value_heads": 5)", R"("num_key_value_heads" is 5, which does not divide the 32)"},
      {"llama3-8b", R"("hidden_size": 4100)", R"("hidden_size" is 4100, but must be a multiple of the 32 heads)"},
      {"llama3-8b", R"("head_dim": 100)", R"(no kernel fits this model's attention spec: "head_dim" is 100)"},
      {"llama3-8b", R"("num_hidden_layers": 100000)", R"("num_hidden_layers" is 100000, but must be at most)"},
      {"llama3-8b", R"("torch_dtype": "int8")", R"("torch_dtype" is "int8")"},
      {"llama3-8b", R"("partial_rotary_factor": 0.5)", "a partial rotation"},
      {"llama3-8b", R"("sliding_window": 4096)", "a window in this model type"},
      {"llama3-8b", R"("is_causal": false)", "bidirectional attention"},
      {"llama3-8b", R"("per_layer_config": {"0": {"head_dim": 64}})", "layers with sizes of their own"},
      {"phi3-mini", R"("partial_rotary_factor": 2)", R"("partial_rotary_factor" is 2, but must be at most 1)"},
      {"qwen2.5-7b", R"("use_sliding_window": "no")", R"("use_sliding_window" is "no", but must be true or false)"},
      {"qwen2.5-7b", R"("dual_chunk_attention_config": {"chunk_size": 262144})", "dual chunk attention"},
      {"gpt-oss-20b", R"("num_hidden_layers": 36)", R"("layer_types" lists 24 layers, but "num_hidden_layers" is 36)"},
      {"gpt-oss-20b", R"("num_hidden_layers": 1, "layer_types": ["conv"])",
       R"("layer_types"[0] is "conv", but this model)"},
      {"gpt2", R"("add_cross_attention": true)", "cross-attention"},
      {"gpt2", R"("n_head": 7)", R"("n_embd" is 768, but must be a multiple of the 7 heads)"},
      {"deepseek-v3", R"("index_topk": 2048)", "an indexer in this model type"},
      {"deepseek-v3", R"("rope_scaling": {"factor": null})", R"("rope_scaling.factor" is null)"},
      {"deepseek-v3", R"("rope_scaling": {"mscale_all_dim": 1e300})", R"("rope_scaling.mscale_all_dim" is 1e+300)"},
      {"deepseek-v3", R"("architectures": ["DSparkDraftModel"])", "a block drafter of this type"},
      {"gemma3-4b", R"("dflash_config": {"mask_token_id": 7})", "a block drafter in a wrapper"},
      {"qwen3-4b", R"("dflash_config": {"attention_mode": "mla"})", R"("dflash_config.attention_mode" is "mla")"},
      {"qwen3-4b", R"("dflash_config": {"context_window": 512})", "counted from the start of the block"},
      {"qwen3-4b", R"("dflash_config": {"use_swa": true}, "sliding_window": null)", R"("sliding_window" is null)"},
      {"glm-5", R"("index_head_dim": 64)", R"("index_head_dim" is 64, but must be 128)"},
      {"qwen3-next", R"("hidden_act": "gelu")", R"("hidden_act" is "gelu")"},
      {"kimi-linear", R"("num_hidden_layers": 28)", "layer 28 must be in exactly one of"},
      {"kimi-linear", R"("linear_attn_config": {"gate_lower_bound": -5})", "a bounded gate"},
  };
  for (const auto& [model, changes, expected] : cases) {
    EXPECT_THAT(refusal(config(model, changes)), AllOf(StartsWith("config.json: "), HasSubstr(expected)));
  }
  for (const char* field : {"model_type", "num_attention_heads", "hidden_size"}) {
    EXPECT_THAT(refusal(config("llama3-8b", "", field)), HasSubstr(formatted("\"{}\" is missing", field)));
  }
  EXPECT_THAT(refusal(config("qwen2.5-7b", "", "num_key_value_heads")), HasSubstr("is 32 by default"));
  EXPECT_THAT(refusal("[]"), HasSubstr("must be a JSON object"));
}

TEST(ModelConfig, NamesTheOptionThatItRefuses) {
  const std::string llama = config("llama3-8b");
  EXPECT_EQ(refusal(llama, {.tensor_parallel = 3}),
            "config.json: the tensor-parallel size (--tp) is 3, which does not divide the 32 heads of "
            "\"num_attention_heads\"");
  EXPECT_THAT(refusal(config("qwen2.5-7b"), {.tensor_parallel = 7}),
              HasSubstr(R"(is 7, which neither divides the 4 heads of "num_key_value_heads" nor)"));
  EXPECT_THAT(refusal(config("phi3-mini", R"("num_attention_heads": 24, "num_key_value_heads": 6)"), {4}),
              HasSubstr(R"(is 4, which does not divide the 6 heads of "num_key_value_heads")"));
  EXPECT_THAT(refusal(config("qwen3-next", R"("linear_num_key_heads": 4)"), {8}), HasSubstr("linear_num_key_heads"));
  EXPECT_THAT(refusal(llama, {.tensor_parallel = 0}), HasSubstr("(--tp) is 0"));
  EXPECT_THAT(refusal(llama, {.page_size = 0}), HasSubstr("the page size is 0"));
  EXPECT_THAT(refusal(llama, {.dtype = "fp32"}), HasSubstr(R"("dtype" is "fp32", but must be one of)"));
  EXPECT_THAT(refusal(llama, {.kv_dtype = "fp16"}), HasSubstr(R"("kv_dtype" is "fp16", but must be one of)"));
  EXPECT_THAT(refusal(llama, {.kv_dtype = "\"\xFF"}), HasSubstr(R"("kv_dtype" is)"));
  EXPECT_THAT(refusal(llama, {.kv_dtype = "fp8_block"}), HasSubstr("which is for MLA"));
}

// Gives fields of any of the configs odd values, or those of another config.
class Mutator {
 public:
  Mutator() {
    for (const auto& file :
         std::set<std::filesystem::path>(std::filesystem::directory_iterator(source("tests/specs/configs")), {})) {
      configs_.push_back(json::parse(read_file(file)));
      for (const auto& [name, value] : configs_.back().items()) fields_.emplace_back(name, value);
    }
  }

  std::string next() {
    json mutated = pick(configs_);
    for (unsigned changes = 1 + random_() % 3; changes > 0; --changes) mutate(mutated);
    std::string text = mutated.dump();
    if (random_() % 8 == 0) text[random_() % text.size()] = static_cast<char>(random_());
    return text;
  }
  int gpus() { return 1 << random_() % 3; }

 private:
  template <class List>
  const typename List::value_type& pick(const List& list) {
    return list[random_() % list.size()];
  }

  void mutate(json& object) {
    if (object.empty()) return;
    const auto member = std::next(object.begin(), random_() % object.size());
    if (member->is_object() && random_() % 4 != 0) return mutate(*member);
    const auto& [name, value] = pick(fields_);
    const unsigned how = random_() % 4;
    if (how == 0) object.erase(member);
    if (how == 1) *member = pick(odd_values_);
    if (how == 2) object[name] = value;
    if (how == 3) object[name] = pick(odd_values_);
  }

  std::mt19937 random_{1};
  std::vector<json> configs_;
  std::vector<std::pair<std::string, json>> fields_;
  json odd_values_ = json::parse(R"([null, true, 0, -1, 1, 2, 3, 64, 0.5, 1e-300, 1e30, 1e300, 1073741823, 2147483648,
      18446744073709551615, "", "../x", "\u0000é", [], [0], [[1]], ["full_attention"], {}, {"type": 1}])");
};

TEST(ModelConfig, AnyMutatedConfigGivesSpecsOrARefusal) {
  constexpr int kRounds = random_rounds(3000);
  Mutator mutator;
  int refused = 0;
  for (int round = 0; round < kRounds; ++round) {
    const std::string text = mutator.next();
    try {
      EXPECT_GE(derived(text, {.tensor_parallel = mutator.gpus()}).size(), 2U) << text;
    } catch (const Error& error) {
      ++refused;
      EXPECT_EQ(error.kind(), ErrorKind::kBadInput) << text;
      EXPECT_THAT(error.what(), StartsWith("config.json:")) << text;
    }
  }
  EXPECT_GT(refused, kRounds / 5);
  EXPECT_LT(refused, kRounds * 4 / 5);
}

}  // namespace
}  // namespace kernelgen
