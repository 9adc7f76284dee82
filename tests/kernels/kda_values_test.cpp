// KDA against the reference: over specs and batches, on hard values, and across calls.

#include <cmath>
#include <cstring>
#include <limits>

#include "tests/kernels/kda_routes.h"
#include "tools/reference/call_tensors.h"
#include "tools/reference/operators.h"
#include "tools/reference/random.h"

namespace kernelgen {
namespace {

using harness::ExpectedTensor;
using harness::HostTensor;
using harness::Random;
using harness::TensorSet;

// One sequence of several rounds, among others that often end beside a chunk's edge or within the convolution.
std::string random_workload(Random& random) {
  std::vector<std::string> groups(random.integer(1, 4));
  std::ranges::generate(groups, [&] {
    const std::array lengths = {random.integer(0, 4), 16 * random.integer(1, 4) + random.integer(-1, 1),
                                random.integer(0, 40)};
    return formatted("q={}", lengths.at(random.integer(0, 2)));
  });
  groups.insert(groups.begin() + random.integer(0, std::ssize(groups)), formatted("q={}", random.integer(100, 150)));
  return formatted("{},pad={}", joined(groups, "+"), random.integer(0, 2));
}

void fill_row(HostTensor& tensor, std::int64_t row, double value) {
  tensor.write(row * tensor.stride(0), std::vector(tensor.stride(0), value));
}

// The sequence is to start from zeros, whatever its slots hold.
void start_afresh(TensorSet& inputs, std::int64_t sequence) {
  const HostTensor& indices = inputs.at("state_indices");
  const harness::Sizes sizes = {indices.size(0)};
  inputs.try_emplace("has_state", DType::kBool, sizes, std::vector(sizes[0], 1.0)).first->second.set(sequence, 0);
  for (const char* pool : {"state", "conv_state"}) {
    for (std::int64_t column = 0; inputs.contains(pool) && column < indices.stride(0); ++column) {
      fill_row(inputs.at(pool), indices.get_integer(sequence * indices.stride(0) + column), NAN);
    }
  }
}

// Its state is too large for one block.
constexpr std::string_view kSlicedLayer = R"("dtype": "fp16", "num_heads": 1, "head_dim": 128, "v_head_dim": 256,
    "state_layout": "vk", "output_norm": "sigmoid", "norm_eps": 0)";

struct Variant {
  std::string name;
  std::string spec;
  std::string_view target = "sm_90a";
  bool splits = true;
};

std::vector<Variant> variants() {
  return {
      {"KimiSm80", kda_spec(kKimiLayer), "sm_80"},
      {"KimiSm86", kda_spec(kKimiLayer), "sm_86"},
      {"KimiSm90a", kda_spec(kKimiLayer), "sm_90a"},
      {"KimiSm120", kda_spec(kKimiLayer), "sm_120"},
      {"GatedDelta", kda_spec(kGatedDeltaLayer)},
      {"Bare", kda_spec(kBareRecurrence)},
      {"Sizes32And256", kda_spec(R"("num_heads": 1, "num_v_heads": 3, "head_dim": 32, "v_head_dim": 256,
           "state_layout": "kv", "state_dtype": "bf16", "gate": "bounded", "conv_width": 2, "scale": -1,
           "checkpoint_tokens": 64)"),
       "sm_80"},
      {"Sizes256And32", kda_spec(R"("num_heads": 2, "head_dim": 256, "v_head_dim": 32, "state_layout": "vk",
           "state_dtype": "bf16", "gate": "given", "conv_width": 4, "output_norm": "silu", "checkpoint_tokens": 64)"),
       "sm_86", false},
      {"Sizes128And256", kda_spec(kSlicedLayer)},
      {"Size256", kda_spec(R"("num_heads": 1, "num_v_heads": 2, "head_dim": 256, "state_layout": "vk",
           "gate": "given", "decay": "head", "conv_width": 4, "output_norm": "sigmoid", "checkpoint_tokens": 64)"),
       "sm_86", false},
  };
}

class KdaVariants : public testing::TestWithParam<Variant> {};

// The decode route takes long sequences here only because its hint is wrong.
TEST_P(KdaVariants, AreRightOnRandomBatchesOnEveryRoute) {
  const Variant& variant = GetParam();
  Random random(quick_hash(variant.name));
  for (const KdaRoute& route : kKdaRoutes) {
    if (route.spreads && !variant.splits) continue;
    const RoutedRig rig(variant.spec, route, variant.target);
    for (int round = 0; round < 2; ++round) {
      const std::string workload = random_workload(random);
      SCOPED_TRACE(workload);
      TensorSet inputs = rig.random_inputs(workload, round);
      if (round == 1) start_afresh(inputs, random.integer(0, inputs.at("state_indices").size(0) - 1));
      rig.check_on_route(inputs);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Specs, KdaVariants, testing::ValuesIn(variants()),
                         [](const auto& variant) { return variant.param.name; });

TEST(KdaBatches, NegativeSlotsGiveZerosAndRowsBeforeTheFirstOffsetArePadding) {
  for (const std::string_view fields : {kKimiLayer, kGatedDeltaLayer, kBareRecurrence}) {
    on_every_route(kda_spec(fields), [](const RoutedRig& rig) {
      TensorSet inputs = rig.random_inputs("q=9+q=70+q=0+q=20+q=1+q=2,pad=5");
      inputs.at("cu_seqlens").set(0, 6);
      inputs.at("state_indices").set(1, -1);
      inputs.at("state_indices").set(4, -7);
      for (int row = 9; row < 79; ++row) fill_row(inputs.at("v"), row, NAN);
      start_afresh(inputs, 2);
      start_afresh(inputs, 5);
      rig.check_on_route(inputs);
    });
  }
}

// A call that names a slot twice can leave the flags of ArrivalFlags behind.
TEST(KdaBatches, ASequenceThatStartsAfreshIgnoresFlagsInItsSlot) {
  static constexpr std::uint64_t kFlag = 0xFFA5'FFC3'FF9E'FFB7;
  on_every_route(kda_spec(kGatedDeltaLayer), [](const RoutedRig& rig) {
    TensorSet inputs = rig.random_inputs("q=110");
    start_afresh(inputs, 0);
    HostTensor& pool = inputs.at("conv_state");
    const std::int64_t slot_bytes = 2 * pool.stride(0);
    std::byte* const slot = pool.data() + inputs.at("state_indices").get_integer(0) * slot_bytes;
    for (std::int64_t byte = 0; byte < slot_bytes; byte += sizeof kFlag) std::memcpy(slot + byte, &kFlag, sizeof kFlag);
    rig.check_on_route(inputs);
  });
}

// Few parts have two segments each. With no decay and small betas, every part's tokens count in all later ones.
TEST(KdaBatches, PartsAreJoinedOnAnyNumberOfSmsInSlicesOfAnyWidth) {
  for (const auto& [sm_count, warps] : {std::pair(5, "1"), std::pair(7, "8"), std::pair(11, "4")}) {
    const Rig rig(kda_spec(kKimiLayer),
                  {.sm_count = sm_count, .choices = {{"route", "spread"}, {"scan-warps", warps}}});
    TensorSet inputs = rig.random_inputs(sm_count == 11 ? "q=100+q=3+q=110" : "q=3+q=210");
    for (int token = 0; token < 213; ++token) {
      fill_row(inputs.at("g"), token, -30);
      fill_row(inputs.at("beta"), token, -2);
    }
    rig.check(inputs);
  }
}

TEST(KdaBatches, DecodesAmongPromptsAreTakenOnceByTheirOwnKernel) {
  for (const std::string_view fields : {kGatedDeltaLayer, kSlicedLayer}) {
    const Rig rig(kda_spec(fields), {.sm_count = 1});
    TensorSet inputs = rig.random_inputs("q=20+q=4+q=5+q=1+q=0+q=2+q=18,pad=1");
    inputs.at("state_indices").set(5, -1);
    const Outcome outcome = rig.check(inputs);
    if (testing_on_gpu()) continue;
    EXPECT_THAT(outcome.kernels, testing::IsSupersetOf({"kda_decode", "kda_fused"}));
  }
}

TEST(KdaBatches, AsManyTokensAsSequencesNeedNotBeOneEach) {
  EXPECT_THAT(Rig(kda_spec(kKimiLayer)).check("batch=5,q=0+q=6+q=1").kernels, testing::ElementsAre("kda_decode"));
}

TEST(KdaBatches, TheSameCallGivesTheSameBits) {
  on_every_route(kda_spec(kKimiLayer), [](const RoutedRig& rig) {
    const TensorSet inputs = rig.random_inputs(kKdaBatch);
    const Outcome first = rig.run(inputs, rig.route().hints);
    const Outcome second = rig.run(inputs, rig.route().hints);
    for (const char* name : {"out", "state"}) {
      EXPECT_TRUE(first.tensors.at(name).bytes() == second.tensors.at(name).bytes()) << name;
    }
  });
}

TEST(KdaValues, ALogDecayMayBeAnythingUpToZero) {
  constexpr std::array kDecays = {0.0,   -1e-4,  -0.5,  -5.1,    -5.6,
                                  -30.0, -200.0, -1e30, -3.4e38, -std::numeric_limits<double>::infinity()};
  on_every_route(kda_spec(kBareRecurrence), [&](const RoutedRig& rig) {
    TensorSet inputs = rig.random_inputs("q=70+q=35");
    HostTensor& gates = inputs.at("g");
    // Rare collapses among mild decays, which a prefix sum would swallow.
    Random random(3);
    for (std::int64_t index = 0; index < gates.element_count(); index += random.integer(1, 20)) {
      gates.set(index, kDecays.at(random.integer(0, kDecays.size() - 1)));
    }
    rig.check_on_route(inputs);
    for (const double decay : kDecays) {
      SCOPED_TRACE(decay);
      gates.write(0, std::vector(gates.element_count(), decay));
      rig.check_on_route(inputs);
    }
  });
}

// Half of the tokens forget everything, so that a chunk decays about as far as its quick factors reach, and the others
// still see their neighbours.
TEST(KdaValues, QueriesAndKeysMayBeTinyOrHugeUnderAFastDecay) {
  const RoutedRig rig(kda_spec(kBareRecurrence), kFusedRoute);
  for (const auto& [query_size, key_size] : {std::pair(1e-15, 1e15), std::pair(1e15, 1e-15)}) {
    SCOPED_TRACE(query_size);
    TensorSet inputs = rig.random_inputs("q=40");
    Random random(6);
    random.fill(inputs.at("q"), 0, inputs.at("q").element_count(), query_size);
    random.fill(inputs.at("k"), 0, inputs.at("k").element_count(), key_size / 10);
    random.fill(inputs.at("state"), 0, inputs.at("state").element_count(), 1 / key_size);
    for (std::int64_t token = 0; token < 40; ++token) {
      fill_row(inputs.at("g"), token, token % 16 < 8 ? -10.3 : 0);
      fill_row(inputs.at("beta"), token, 0.5 / (key_size * key_size));
    }
    rig.check_on_route(inputs);
  }
}

TEST(KdaValues, ActivationsMaySaturate) {
  const auto check = [](const RoutedRig& rig) {
    TensorSet inputs = rig.random_inputs("q=70+q=35");
    Random random(4);
    for (const char* name : {"g", "beta", "z"}) random.fill(inputs.at(name), 0, inputs.at(name).element_count(), 60);
    inputs.at("g").set(5, INFINITY);
    rig.check_on_route(inputs);
  };
  on_every_route(kda_spec(kKimiLayer), check);
  check(RoutedRig(kda_spec(kGatedDeltaLayer), kFusedRoute));
}

TEST(KdaValues, AnOutputNeedNotFitFp16BeforeItsNorm) {
  const std::string spec = kda_spec(kSlicedLayer);
  // Decode takes a state of this size in slices, so both routes keep outputs in memory before the norm.
  for (const KdaRoute& route : {kDecodeRoute, kFusedRoute}) {
    const RoutedRig rig(spec, route);
    for (const auto& [value_size, state_size] : {std::pair(1e-6, 1e-7), std::pair(1e3, 1e8)}) {
      SCOPED_TRACE(formatted("{} on a state of {}", route.first_kernel, state_size));
      TensorSet inputs = rig.random_inputs("q=20");
      Random random(5);
      random.fill(inputs.at("v"), 0, inputs.at("v").element_count(), value_size);
      random.fill(inputs.at("state"), 0, inputs.at("state").element_count(), state_size);
      rig.check_on_route(inputs);
    }
  }
}

// With no decay and a beta of 1, a chunk's triangular matrix is then nearly all ones.
TEST(KdaValues, KeysMayBeCorrelated) {
  on_every_route(kda_spec(kBareRecurrence), [](const RoutedRig& rig) {
    for (const double own_share : {0.0, 0.1, 0.5}) {
      SCOPED_TRACE(own_share);
      TensorSet inputs = rig.random_inputs("q=130");
      HostTensor& keys = inputs.at("k");
      for (std::int64_t index = 0; index < keys.element_count(); ++index) {
        keys.set(index, (index % 2 == 0 ? 0.125 : -0.125) + own_share * keys.get(index));
      }
      for (std::int64_t token = 0; token < keys.size(0); ++token) {
        fill_row(inputs.at("g"), token, 0);
        fill_row(inputs.at("beta"), token, 1);
      }
      rig.check_on_route(inputs);
    }
  });
}

// At a beta of 1, T's entries cancel exactly, however they are rounded. At other betas they do not.
TEST(KdaValues, OneKeyMayRepeatAtAnyModerateBeta) {
  on_every_route(kda_spec(kBareRecurrence), [](const RoutedRig& rig) {
    for (const double beta : {0.3, 0.7, 1.2, 1.45}) {
      SCOPED_TRACE(beta);
      TensorSet inputs = rig.random_inputs("q=130");
      for (std::int64_t token = 0; token < inputs.at("k").size(0); ++token) {
        fill_row(inputs.at("k"), token, 0.125);
        fill_row(inputs.at("g"), token, 0);
        fill_row(inputs.at("beta"), token, beta);
      }
      rig.check_on_route(inputs);
    }
  });
}

TEST(KdaValues, ASplitAddsNoErrorAlongARepeatedKey) {
  const Rig rig(kda_spec(kBareRecurrence), {.sm_count = 4, .choices = {{"route", "spread"}}});
  TensorSet inputs = rig.random_inputs("q=12k");
  std::vector<double> key(inputs.at("k").stride(0));
  for (std::size_t channel = 0; channel < key.size(); ++channel) key[channel] = 0.17 * std::sin(channel * channel);
  for (std::int64_t token = 0; token < inputs.at("k").size(0); ++token) {
    for (const char* name : {"q", "k"}) inputs.at(name).write(token * std::ssize(key), key);
    fill_row(inputs.at("g"), token, 0);
    fill_row(inputs.at("beta"), token, 0.5);
  }
  fill_row(inputs.at("state"), inputs.at("state_indices").get_integer(0), 0);
  rig.check(inputs);
}

// Each call takes its own rows of the same tensors, to which the rest are padding.
void run_rows(const RoutedRig& rig, TensorSet& tensors, double first, double end) {
  tensors.at("cu_seqlens") = int32_vector({first, end});
  rig.run_in_place(tensors);
}

TEST(KdaCalls, ASequenceCutAnywhereAndThenDecodedEqualsOnePass) {
  constexpr int kTokens = 104;
  constexpr int kPrompt = 101;
  for (const std::string_view fields : {kKimiLayer, kGatedDeltaLayer}) {
    const std::array prefills = {RoutedRig(kda_spec(fields), kFusedRoute),
                                 RoutedRig(kda_spec(fields), kMultiKernelRoute)};
    const RoutedRig decode(kda_spec(fields), kDecodeRoute);
    const TensorSet inputs = decode.random_inputs(formatted("q={}", kTokens));
    const auto one_pass = harness::reference(decode.spec(), inputs);
    for (const int cut : {0, 1, 2, 3, 15, 16, 17, 42, 64, 65, 99, 100}) {
      SCOPED_TRACE(formatted("{} cut at {}", fields, cut));
      TensorSet tensors = harness::with_outputs(decode.spec(), inputs);
      run_rows(prefills.at(cut % 2), tensors, 0, cut);
      run_rows(prefills.at(cut / 2 % 2), tensors, cut, kPrompt);
      for (int token = kPrompt; token < kTokens; ++token) run_rows(decode, tensors, token, token + 1);
      expect_agreement(one_pass, tensors);
    }
  }
}

TEST(KdaDrafts, AreRightWithAnyLengthsAndNegativeSlots) {
  for (const std::string_view fields : {kKimiLayer, kGatedDeltaLayer}) {
    const RoutedRig rig(kda_spec(fields, kSpeculative), {kDecodeRoute.first_kernel, 132, {}});
    for (int seed = 0; seed < 6; ++seed) {
      TensorSet inputs = rig.random_inputs("q=5+q=0+q=1+q=3+q=5+q=2,pad=1", seed);
      start_afresh(inputs, seed);
      HostTensor& indices = inputs.at("state_indices");
      for (std::int64_t index = seed; index < indices.element_count(); index += 4) indices.set(index, -1);
      rig.check_on_route(inputs);
    }
  }
}

// Compares so many rows of two tensors, each from a row of its own.
void expect_same_rows(const HostTensor& actual, std::int64_t first, const HostTensor& source, std::int64_t source_first,
                      std::int64_t rows) {
  const auto rows_of = [&](const HostTensor& tensor, std::int64_t from) {
    std::vector<double> values(rows * tensor.stride(0));
    tensor.read(from * tensor.stride(0), values);
    return values;
  };
  // Two kernels need not round alike, but this is a tenth of what the reference allows.
  const harness::Sizes sizes = {rows, actual.stride(0)};
  expect_agreement({ExpectedTensor{"rows", sizes, harness::ErrorMeasure::kRelativeRms, 1e-3, 0, rows,
                                   rows_of(source, source_first)}},
                   {{"rows", HostTensor(actual.dtype(), sizes, rows_of(actual, first))}});
}

TEST(KdaDrafts, AcceptingAnyPrefixEqualsPlainDecoding) {
  constexpr int kDraft = 4;
  for (const std::string_view fields : {kKimiLayer, kGatedDeltaLayer}) {
    const RoutedRig plain(kda_spec(fields), kDecodeRoute);
    const RoutedRig speculative(kda_spec(fields, kSpeculative), kDecodeRoute);
    // Tokens for two drafts, and a slot for each token of one.
    TensorSet inputs = harness::with_outputs(plain.spec(), plain.random_inputs("q=8+batch=3,q=0"));
    const std::vector<double> slots = inputs.at("state_indices").values();
    inputs.at("state_indices") = int32_vector({slots[0]});
    for (int accepted = 1; accepted <= kDraft; ++accepted) {
      SCOPED_TRACE(formatted("{} accepting {}", fields, accepted));
      TensorSet drafted = inputs;
      drafted.at("state_indices") = {DType::kInt32, {1, kDraft}, slots};
      drafted.emplace("num_accepted", int32_vector({1}));
      run_rows(speculative, drafted, 0, kDraft);
      drafted.at("num_accepted").set(0, accepted);
      run_rows(speculative, drafted, kDraft, 2 * kDraft);

      TensorSet decoded = inputs;
      for (int token = 0; token < 2 * kDraft; ++token) {
        if (token < accepted || token >= kDraft) run_rows(plain, decoded, token, token + 1);
      }
      expect_same_rows(drafted.at("out"), 0, decoded.at("out"), 0, accepted);
      expect_same_rows(drafted.at("out"), kDraft, decoded.at("out"), kDraft, kDraft);
      for (const char* pool : {"state", "conv_state"}) {
        expect_same_rows(drafted.at(pool), std::lround(slots.back()), decoded.at(pool), std::lround(slots[0]), 1);
      }
    }
  }
}

}  // namespace
}  // namespace kernelgen
