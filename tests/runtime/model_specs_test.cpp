// Specs from a model's config, through the shared library.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <kernelgen/kernelgen.hpp>

namespace kernelgen {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Key;

constexpr std::string_view kConfig =
    R"({"model_type": "llama", "hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8})";

void count_call(void* calls, const char* /*name*/, const char* /*json*/) { ++*static_cast<int*>(calls); }

TEST(ModelSpecs, ComeByName) {
  EXPECT_THAT(model_specs(kConfig), ElementsAre(Key("llama-append"), Key("llama-append-rope"), Key("llama-attention"),
                                                Key("llama-kv-copy-pages"), Key("llama-kv-pack")));
}

TEST(ModelSpecs, FollowEveryOption) {
  const auto specs = model_specs(kConfig, {.tensor_parallel = 4, .page_size = 32, .dtype = "fp16", .kv_dtype = "fp8"});
  EXPECT_THAT(specs.at("llama-attention"),
              AllOf(HasSubstr(R"("num_heads": 8,)"), HasSubstr(R"("page_size": 32,)"), HasSubstr(R"("dtype": "fp16")"),
                    HasSubstr(R"("kv_dtype": "fp8_e4m3")")));
}

TEST(ModelSpecs, NeedNoOptions) {
  int calls = 0;
  EXPECT_EQ(kernelgen_model_specs(kConfig.data(), kConfig.size(), nullptr, count_call, &calls), KERNELGEN_OK);
  EXPECT_EQ(calls, 5);
}

TEST(ModelSpecs, ARefusalNamesItsCauseAndGivesNone) {
  int calls = 0;
  const auto refusal = [&](const char* config, const kernelgen_model_options& options, kernelgen_spec_callback each) {
    EXPECT_EQ(kernelgen_model_specs(config, kConfig.size(), &options, each, &calls), KERNELGEN_BAD_INPUT);
    return std::string(kernelgen_last_error());
  };
  constexpr std::size_t kSize = sizeof(kernelgen_model_options);
  EXPECT_THAT(refusal(kConfig.data(), {kSize, 3}, count_call), HasSubstr("is 3, which does not divide the 32 heads"));
  EXPECT_THAT(refusal(kConfig.data(), {}, count_call), HasSubstr("options.struct_size is 0"));
  EXPECT_EQ(refusal(nullptr, {kSize}, count_call), "config is null");
  EXPECT_EQ(refusal(kConfig.data(), {kSize}, nullptr), "each is null");
  EXPECT_EQ(calls, 0);
}

}  // namespace
}  // namespace kernelgen
