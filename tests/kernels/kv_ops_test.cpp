// kv_append, kv_gather, kv_copy_pages and kv_pack against the reference.

#include <cstring>
#include <limits>

#include "tests/kernels/placements.h"
#include "tests/kernels/rig.h"
#include "tests/support/helpers.h"
#include "tools/reference/call_tensors.h"
#include "tools/reference/operators.h"

namespace kernelgen {
namespace {

using harness::HostTensor;
using harness::StagedCall;
using harness::TensorSet;
using testing::HasSubstr;

constexpr std::string_view kFp8 = R"(, "kv_dtype": "fp8_e4m3")";
constexpr std::string_view kRope = R"(, "rope": "half", "num_heads": 8)";

std::string cache_spec(std::string_view op, std::string_view fields = "", int kv_heads = 2, int head_dim = 128) {
  return formatted(R"({{"op": "kv_{}", "num_kv_heads": {}, "head_dim": {}, "page_size": 12{}}})", op, kv_heads,
                   head_dim, fields);
}

std::string copy_spec(int page_bytes) {
  return formatted(R"({{"op": "kv_copy_pages", "page_bytes": {}}})", page_bytes);
}

std::vector<std::string> every_kind() {
  return {
      cache_spec("append"),
      cache_spec("append", R"(, "v_head_dim": 200, "dtype": "fp16", "kv_dtype": "fp8_e4m3")", 3, 72),
      cache_spec("append", kRope),
      cache_spec("append", R"(, "rope": "half", "rope_dim": 20, "num_heads": 5, "kv_dtype": "fp8_e4m3")", 1, 80),
      cache_spec("append", R"(, "rope": "interleaved", "rope_dim": 36, "num_heads": 3, "dtype": "fp16")", 1, 64),
      cache_spec("append", R"(, "rope": "half", "rope_dim": 64, "num_heads": 37, "v_head_dim": 8)", 5, 512),
      cache_spec("gather", R"(, "v_head_dim": 64)", 70, 192),
      cache_spec("gather", kFp8),
      copy_spec(16),
      copy_spec(40'003),
  };
}

TEST(KvOps, AgreeWithTheReference) {
  for (const std::string& spec : every_kind()) {
    for (const std::string_view target : {"sm_80", "sm_120"}) {
      SCOPED_TRACE(formatted("{} on {}", spec, target));
      const Rig rig(spec, {.target = target});
      EXPECT_EQ(rig.check("q=21+pad=2").kernels.size(), 1);
      EXPECT_THAT(rig.check("q=0").kernels, testing::IsEmpty());
    }
  }
}

TEST(KvOps, IndicesMayBeOfEitherWidthAndOneScaleMayServeAllHeads) {
  const Rig rig(cache_spec("append", formatted("{}{}", kRope, kFp8)));
  TensorSet inputs = rig.random_inputs("q=9+pad=1");
  const auto retype = [&](const char* name, DType dtype) {
    inputs.at(name) = HostTensor(dtype, inputs.at(name).sizes(), inputs.at(name).values());
  };
  retype("slot_mapping", DType::kInt32);
  retype("positions", DType::kInt64);
  inputs.at("k_scale") = HostTensor(DType::kFp32, {1}, {0.25});
  rig.check(inputs);
}

// Every bf16 value, so every tie, subnormal, overflow and NaN, with and without the conversion instructions.
TEST(KvOps, QuantisingRoundsEveryValueAsTheFormatSays) {
  for (const std::string_view target : {"sm_80", "sm_89"}) {
    const Rig rig(cache_spec("append", kFp8), {.target = target});
    TensorSet inputs = rig.random_inputs("q=256");
    for (std::int64_t bits = 0; bits < 1 << 16; ++bits) std::memcpy(inputs.at("k").data() + 2 * bits, &bits, 2);
    inputs.at("k_scale") = HostTensor(DType::kFp32, {1}, {1});
    rig.check(inputs);
  }
}

TEST(KvOps, EveryCodeIsReadBackExactly) {
  for (const std::string_view target : {"sm_80", "sm_89"}) {
    const Rig rig(cache_spec("gather", kFp8), {.target = target});
    TensorSet inputs = rig.random_inputs("q=1");
    HostTensor& cache = inputs.at("k_cache");
    for (std::size_t byte = 0; byte < cache.byte_count(); ++byte) cache.data()[byte] = static_cast<std::byte>(byte);
    rig.check(inputs);
  }
}

TEST(KvOps, QueriesMayBeRotatedInPlace) {
  const Rig rig(cache_spec("append", kRope));
  const TensorSet inputs = rig.random_inputs("q=9+pad=1");
  TensorSet tensors = harness::with_outputs(rig.spec(), inputs);
  tensors.at("q_out") = tensors.at("q");
  StagedCall staged = rig.stage(tensors);
  EditableCall in_place(staged.call());
  in_place["q"].tensor.data = in_place["q_out"].tensor.data;
  rig.op().launch(in_place.call);
  staged.finish();
  rig.expect_right(inputs, tensors);

  in_place["q"].strides[1] = 0;
  EXPECT_THAT(error_message(ErrorKind::kBadInput, [&] { rig.op().launch(in_place.call); }),
              HasSubstr("q_out: is written"));
}

TEST(KvOps, CachesMayBeInterleavedWithHeadsBeforeTokens) {
  constexpr std::int64_t kHead = 12 * 128;
  for (const std::string& spec : {cache_spec("append", kRope), cache_spec("gather", kFp8)}) {
    const Rig rig(spec);
    const harness::Sizes strides = {4 * kHead + 8, 128, kHead, 1};
    check_placed(rig, rig.random_inputs("q=30"), {{{"k_cache", 8, strides}, {"v_cache", 8 + 2 * kHead, strides}}});
  }
}

TEST(KvOps, ASlotMayLieBeyond32BitsOfElements) {
  check_with_far_pages(Rig(cache_spec("append")), "q=9", 12 * 2 * 128, 12);
}

// With no check of the metadata, an index out of range counts as padding. 2^32 must not wrap round to 0.
TEST(KvOps, WrongIndicesTouchNothing) {
  for (const std::string& spec : {cache_spec("append"), cache_spec("gather", kFp8), copy_spec(16)}) {
    const Rig rig(spec);
    TensorSet padded = rig.random_inputs("q=4");
    const char* name = padded.contains("dst") ? "dst" : "slot_mapping";
    TensorSet wrong = padded;
    padded.at(name).poison();
    const double huge = padded.contains("dst") ? std::numeric_limits<int>::max() : 0x1p32;
    wrong.at(name) = HostTensor(wrong.at(name).dtype(), {4}, {24, -7, huge, -huge});
    rig.expect_right(padded, rig.run(wrong).tensors);
  }
}

TEST(KvOps, WrongMetadataIsNamed) {
  const auto refusal = [](const std::string& json, const char* name, double value) {
    const Spec spec = parse_spec(json);
    TensorSet inputs = harness::random_inputs(spec, parse_workload("q=2"), 1);
    for (const char* known : {"slot_mapping", "src", "dst"}) {
      const double first = known == std::string_view("dst") ? 2 : 0;
      if (inputs.contains(known)) inputs.at(known) = HostTensor(DType::kInt32, {2}, {first, first + 1});
    }
    inputs.at(name).set(1, value);
    return error_message(ErrorKind::kBadInput, [&] { harness::check_inputs(spec, inputs); });
  };
  EXPECT_EQ(refusal(cache_spec("gather"), "slot_mapping", 24),
            "slot_mapping[1] is 24, but k_cache has 24 slots (2 pages of 12)");
  EXPECT_THAT(refusal(cache_spec("append"), "slot_mapping", 24), HasSubstr("k_cache has 24 slots"));
  EXPECT_THAT(refusal(cache_spec("append"), "slot_mapping", 0),
              HasSubstr("slot_mapping[1] is 0, but so is slot_mapping[0]"));
  EXPECT_EQ(refusal(cache_spec("append", kRope), "positions", 512), "positions[1] is 512, but cos_sin has 512 rows");
  EXPECT_EQ(refusal(cache_spec("append", kRope), "positions", -1), "positions[1] is -1, but cos_sin has 512 rows");
  EXPECT_EQ(refusal(copy_spec(16), "src", 5), "src[1] is 5, but there are 5 pages");
  EXPECT_THAT(refusal(copy_spec(16), "dst", 2), HasSubstr("dst[1] is 2, but so is dst[0]"));
  EXPECT_THAT(refusal(copy_spec(16), "src", 2), HasSubstr("src[1] is 2, but so is dst[0]"));
}

TEST(KvOps, PacksAndUnpacksAnyStretchOfTheRecords) {
  const Rig rig(R"({"op": "kv_pack"})");
  TensorSet inputs = rig.random_inputs("q=5+pad=1");
  rig.check(inputs);
  for (const double unpacks : {0, 1}) {
    inputs.at("task") = HostTensor(DType::kInt64, {4}, {499, 1510, unpacks, unpacks - 1});
    rig.check(inputs);
  }
  for (const auto& [name, index, value, text] : {std::tuple("entries", 3, 7, "entries[1, 0] is 7, but"),
                                                 {"entries", 4, 90, "entries[1] "},
                                                 {"task", 0, -1, "task[0] is -1, but"},
                                                 {"task", 1, 4000, "task[1] is 4000, but"}}) {
    TensorSet wrong = inputs;
    wrong.at("entries").write(15, std::vector<double>{0, 0, 0});
    wrong.at(name).set(index, value);
    EXPECT_THAT(rig.run(wrong).fault, HasSubstr(text));
    EXPECT_THAT(error_message(ErrorKind::kBadInput, [&] { harness::check_inputs(rig.spec(), wrong); }),
                HasSubstr(text));
  }
}

TEST(KvOps, AppendMovesEachByteAboutOnce) {
  if (testing_on_gpu()) GTEST_SKIP() << "only the simulator counts work";
  for (const std::string& fields :
       {std::string(), std::string(kFp8), std::string(kRope), formatted("{}{}", kRope, kFp8)}) {
    const Rig rig(cache_spec("append", fields));
    const sim::Counters work = rig.check("q=64").counters.value();
    const auto least = static_cast<double>(harness::useful_work(rig.spec(), parse_workload("q=64")).bytes);
    EXPECT_EQ(work.launches, 1);
    EXPECT_LE(work.global_read_bytes + work.global_write_bytes, 1.15 * least) << fields;
  }
}

}  // namespace
}  // namespace kernelgen
