// Attention's variants against the reference, alone and combined.

#include <cstring>
#include <limits>
#include <random>
#include <set>

#include "tests/kernels/attention_specs.h"
#include "tests/kernels/rig.h"
#include "tests/kernels/rows.h"
#include "tests/support/helpers.h"
#include "tools/reference/operators.h"
#include "tools/reference/random.h"

namespace kernelgen {
namespace {

using harness::HostTensor;
using harness::LengthHints;
using harness::TensorSet;

// Its softcap changes nothing, its score hides the first 150 keys and every third, and its window holds any tree.
std::string bidirectional_tree_attention() {
  return attention_spec(R"("num_heads": 6, "num_kv_heads": 2, "head_dim": 64, "causal": false, "tree_mask": true,
                           "sliding_window": 290, "softcap": 1e30,
                           "score": "kv_pos < 150 || kv_pos % 3 == 0 ? -1.0 / 0 : score")");
}

// Its window is shorter than the branches of a large tree.
std::string windowed_tree_attention() {
  return attention_spec(R"("num_heads": 4, "num_kv_heads": 1, "head_dim": 64, "page_size": 8, "tree_mask": true,
                           "sliding_window": 6, "alibi": true)");
}

// Uses every variable, and indexes `bias` with negative numbers too.
std::string attention_with_everything(int v_head_dim) {
  return attention_spec(formatted(R"("v_head_dim": {},)", v_head_dim) + R"json(
      "dtype": "fp16", "num_heads": 6, "num_kv_heads": 2, "head_dim": 72,
      "page_size": 5, "page_table": "csr", "kv_dtype": "fp8_e4m3", "causal": false, "sliding_window": 200,
      "softcap": 4, "alibi": true, "sinks": true, "inputs": {"bias": "fp32", "prefix": "int32"},
      "mask": "kv_pos <= q_pos - head || kv_pos < prefix[seq] || kv_pos == kv_len - q_len / 2",
      "score": "score * (1 + head / 8.0) + bias[q_pos - kv_pos] + tanh(seq - kv_pos % 3)")json");
}

// Hides a third of each context in long runs, which differ between the KV heads.
std::string attention_with_holes() {
  return attention_spec(R"("num_heads": 4, "num_kv_heads": 2, "head_dim": 64, "page_size": 16,
                           "mask": "(kv_pos / 300 + head / 2) % 3 != 1")");
}

// Returns the kernels that ran. The hints claim a decode, and long queries over few keys.
std::set<std::string> check_with_any_hints(const Rig& rig, const TensorSet& inputs) {
  const auto expected = harness::reference(rig.spec(), inputs);
  std::set<std::string> kernels;
  for (const LengthHints hints : {LengthHints{}, LengthHints{1, 0}, LengthHints{1 << 20, 1}}) {
    const Outcome outcome = rig.run(inputs, hints);
    SCOPED_TRACE(formatted("hints {} and {}, by {}", hints.max_q_len, hints.max_kv_len, joined(outcome.kernels)));
    expect_agreement(expected, outcome.tensors);
    kernels.insert(outcome.kernels.begin(), outcome.kernels.end());
  }
  return kernels;
}

struct Subject {
  std::string name;
  std::string spec;
  std::string_view target = "sm_90a";
};

class AttentionHooks : public testing::TestWithParam<Subject> {};

TEST_P(AttentionHooks, AgreeWithTheReferenceInEveryKernel) {
  const Rig rig(GetParam().spec, {.target = GetParam().target});
  const auto& spec = std::get<AttentionSpec>(rig.spec().op);
  const int longest = spec.tree_mask ? 64 : 150;
  // The last has rows that see no key, and a sequence with no rows.
  const std::vector<std::string> workloads = {
      std::string(kDecodeBatch), formatted("q={},kv=700+q=3,kv=40", 32 / spec.group_size() + 1),
      formatted("q={},kv=330", longest), formatted("kv=300+q={}+q=0,kv=9+q=20,kv=7+q=2,kv=0,pad=3", longest)};
  std::set<std::string> kernels;
  for (const std::string& workload : workloads) {
    SCOPED_TRACE(workload);
    kernels.merge(check_with_any_hints(rig, rig.random_inputs(workload)));
  }
  EXPECT_EQ(kernels.size(), rig.op().compile(rig.target()).size()) << joined(kernels);
}

INSTANTIATE_TEST_SUITE_P(Specs, AttentionHooks,
                         testing::Values(Subject{"Softcap", gemma2_attention()}, Subject{"Sinks", gpt_oss_attention()},
                                         Subject{"Alibi", alibi_attention()},
                                         Subject{"Documents", document_attention()},
                                         Subject{"Holes", attention_with_holes()},
                                         Subject{"Tree", csr_tree_attention()},
                                         Subject{"BidirectionalTree", bidirectional_tree_attention(), "sm_120"},
                                         Subject{"TreeInWindow", windowed_tree_attention()},
                                         Subject{"Everything", attention_with_everything(40), "sm_80"},
                                         Subject{"EverythingOnHopper", attention_with_everything(88)}),
                         [](const auto& subject) { return subject.param.name; });

TEST(AttentionSinks, AloneGiveZerosAndTheirOwnLogit) {
  const Rig rig(gpt_oss_attention());
  for (const std::string_view workload : {"q=1,kv=0", "q=40,kv=0"}) {
    const TensorSet tensors = rig.check(workload).tensors;
    EXPECT_THAT(tensors.at("out").values(), testing::Each(0));
    EXPECT_THAT(gathered(tensors.at("lse"), {0}).values(),
                testing::Pointwise(testing::DoubleNear(1e-5), tensors.at("sinks").values()));
  }
}

// Sinks of about the keys' whole weight show whether one is counted once for each split.
TEST(AttentionSinks, CountOnceInASplitDecodeWhateverTheirSize) {
  const Rig rig(csr_tree_attention());
  const double none = -std::numeric_limits<double>::infinity();
  // The last block merges the partials of the first, and the combine kernel those of the second.
  for (const auto& [workload, launches] : {std::pair{"kv=3000", 1}, {"q=4,kv=6000", 2}}) {
    TensorSet inputs = rig.random_inputs(workload);
    inputs.at("sinks") = {DType::kFp32, {8}, {8, 9, 10, 7, none, -1e30, 1e30, 200}};
    EXPECT_THAT(rig.check(inputs).kernels, testing::SizeIs(launches));
  }
}

TEST(AttentionSoftcap, HoldsLogitsOfAnySize) {
  const Rig rig(gemma2_attention());
  for (const double factor : {0.0, 1e-3, 16.0, 1e20}) {
    SCOPED_TRACE(factor);
    TensorSet inputs = rig.random_inputs("kv=100+q=40,kv=70");
    HostTensor& q = inputs.at("q");
    for (std::int64_t index = 0; index < q.element_count(); ++index) q.set(index, q.get(index) * factor);
    rig.check(inputs);
  }
}

// Any bits will do: a row need not see itself, nor anything. The first rows see the last token alone, none and all.
TEST(AttentionTree, FollowsEachOf64Bits) {
  for (const auto& [spec, target] : {std::pair{csr_tree_attention(), "sm_90a"},
                                     {bidirectional_tree_attention(), "sm_120"},
                                     {windowed_tree_attention(), "sm_90a"}}) {
    const Rig rig(spec, {.target = target});
    TensorSet inputs = rig.random_inputs("q=64,kv=216+q=64+q=33,kv=200");
    std::vector<std::uint64_t> rows(inputs.at("tree_mask").size(0));
    std::ranges::generate(rows, std::mt19937_64(rows.size()));
    rows[0] = rows[63] = rows[127] = std::uint64_t{1} << 63;
    rows[1] = rows[64] = 0;
    rows[2] = ~std::uint64_t{0};
    std::memcpy(inputs.at("tree_mask").data(), rows.data(), rows.size() * sizeof rows[0]);
    check_with_any_hints(rig, inputs);
  }
}

TEST(AttentionInputs, ReadAsZeroPastTheirEnd) {
  for (const auto& [spec, target] :
       {std::pair{document_attention(), "sm_90a"}, {attention_with_everything(40), "sm_80"}}) {
    const Rig rig(spec, {.target = target});
    for (const int size : {0, 1, 101}) {
      SCOPED_TRACE(formatted("{} elements", size));
      TensorSet inputs = rig.random_inputs(kMixedBatch);
      std::vector<std::int64_t> kept;
      append_range(kept, 0, size);
      for (const expression::Input& input : std::get<AttentionSpec>(rig.spec().op).inputs()) {
        inputs.at(input.name) = gathered(inputs.at(input.name), kept);
      }
      check_with_any_hints(rig, inputs);
    }
  }
}

TEST(AttentionInputs, NeedNotBeInOrder) {
  const Rig rig(document_attention());
  TensorSet inputs = rig.random_inputs("q=200,kv=700+kv=650");
  harness::Random random(1);
  HostTensor& documents = inputs.at("doc");
  for (std::int64_t index = 0; index < documents.size(0); ++index) {
    documents.set(index, random.integer(0, 90) == 0 ? random.integer(-1, 2) : index / 100 % 3);
  }
  check_with_any_hints(rig, inputs);
}

// Without a split, one block walks some two hundred visible tiles.
TEST(AttentionMask, MayHaveHolesAllOverALongContext) {
  const Rig rig(attention_with_holes());
  check_with_any_hints(rig, rig.random_inputs("kv=20000+q=20,kv=20011"));
  Rig(attention_with_holes(), {.sm_count = 1}).check("kv=20000");
}

}  // namespace
}  // namespace kernelgen
