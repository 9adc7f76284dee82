// The planners of MLA and of the indexer, at sizes too many or too large to run.

#include "codegen/implementation.h"
#include "tests/codegen/any_size.h"
#include "tests/codegen/checked_plan.h"
#include "tests/specs/shapes.h"
#include "tests/support/helpers.h"

namespace kernelgen {
namespace {

using std::int64_t;
using testing::HasSubstr;

CallShape batch(const Spec& spec, int64_t tokens, int64_t sequences, int64_t table_width) {
  return dense_shape(spec, {{"T", tokens}, {"B", sequences}, {"P", 100}, {"max_pages", table_width}});
}

Machine any_machine(std::mt19937_64& random) {
  return {all_targets()[random() % all_targets().size()], static_cast<int>(any_size(random, 8))};
}

// The limits are the call's own sizes, and then looser ones.
void check_any_call(const Spec& spec, int64_t page_size, std::mt19937_64& random) {
  const Machine machine = any_machine(random);
  const int64_t tokens = any_size(random, 12);
  const int64_t sequences = any_size(random, 8);
  const int64_t kv_len = any_size(random, 21);
  SCOPED_TRACE(
      formatted("{} on {} SMs: T {}, B {}, {} keys", spec.canonical, machine.sm_count, tokens, sequences, kv_len));
  const CallShape shape = batch(spec, tokens, sequences, (kv_len + page_size - 1) / page_size);
  checked_plan(spec, machine, shape, {tokens, sequences, kv_len});
  checked_plan(spec, machine, shape, {tokens + any_size(random, 10), sequences, kv_len + any_size(random, 18)});
}

TEST(MlaPlan, StaysWithinTheWorkspaceBound) {
  std::mt19937_64 random(1);
  for (int trial = 0; trial < 3000 && !HasFailure(); ++trial) {
    const int64_t page_size = any_size(random, 12);
    const std::string topk = trial % 2 == 0 ? "null" : std::to_string(any_size(random, 14));
    const Spec spec =
        parse_spec(formatted(R"({{"op": "mla", "num_heads": {}, "scale": 1, "page_size": {}, "topk": {}}})",
                             any_size(random, 8), page_size, topk));
    check_any_call(spec, page_size, random);
  }
}

TEST(MlaPlan, SplitsAChunkThatWouldLeaveItsLastWaveMostlyIdle) {
  const Spec spec = parse_spec(R"({"op": "mla", "num_heads": 128, "scale": 1, "page_size": 64})");
  const auto launches = [&](int64_t tokens) {
    return plan_launch(spec, {default_target(), 132}, batch(spec, tokens, 1, 64)).launches.size();
  };
  EXPECT_EQ(launches(80), 2);
  EXPECT_EQ(launches(130), 1);
}

TEST(DsaIndexPlan, StaysWithinTheWorkspaceBound) {
  std::mt19937_64 random(1);
  for (int trial = 0; trial < 5000 && !HasFailure(); ++trial) {
    const int64_t page_size = any_size(random, 12);
    const Spec spec = parse_spec(
        formatted(R"({{"op": "dsa_index", "num_heads": 4, "page_size": {}, "topk": {}, "workspace_mib": {}}})",
                  page_size, any_size(random, 18), 8 + any_size(random, 10)));
    check_any_call(spec, page_size, random);
  }
}

TEST(DsaIndexPlan, SaysWhetherOneRowOrTheirNumberIsTooLarge) {
  const Spec spec =
      parse_spec(R"({"op": "dsa_index", "num_heads": 4, "page_size": 64, "topk": 8, "workspace_mib": 1})");
  const auto refusal = [&](int64_t tokens, int64_t table_width) {
    return error_message(ErrorKind::kBadInput,
                         [&] { plan_launch(spec, {default_target(), 132}, batch(spec, tokens, 1, table_width)); });
  };
  EXPECT_THAT(refusal(1, 4097), HasSubstr("a row holds 262208 positions, so the scores of one token need 2 MiB"));
  EXPECT_THAT(refusal(4097, 4096), HasSubstr("the scores of 4097 tokens do not fit 4096 pieces of 1 MiB"));
}

TEST(MlaKernels, FitForEveryLatentAndRopeSizeOnEveryTarget) {
  for (int rank = 16; rank <= 512; rank += 16) {
    for (int rope = 0; rope <= 128; rope += 16) {
      for (const std::string_view format : {"bf16", "fp8_block"}) {
        if (format != "bf16" && rank % 128 != 0) continue;
        const Spec spec = parse_spec(formatted(R"({{"op": "mla", "num_heads": 16, "scale": 1, "page_size": 64,
                                                    "kv_lora_rank": {}, "rope_dim": {}, "kv_dtype": "{}"}})",
                                               rank, rope, format));
        for (const Target& target : all_targets()) ASSERT_EQ(kernel_set(spec, target).size(), 4) << spec.canonical;
      }
    }
  }
}

}  // namespace
}  // namespace kernelgen
