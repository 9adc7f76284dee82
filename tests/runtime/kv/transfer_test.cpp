#include "runtime/kv/transfer.h"

#include <random>

#include "tests/runtime/kv/fixture.h"

namespace kernelgen {
namespace {

class KvTransfer : public KvTest {
 protected:
  std::shared_ptr<kv::Pool> pool_of(const std::vector<kv::Layer>& layers, std::int64_t page_size) {
    return std::make_shared<kv::Pool>(context.get()->engine, device, layers, page_size, 8 * kGranule);
  }
};

// The large rows make the moves outgrow the small staging buffer, and the device has no room for a larger one.
TEST_F(KvTransfer, MovesEveryRowOfATokenAndNothingElse) {
  constexpr std::int64_t kPageSize = 3;
  constexpr std::int64_t kPages = 5;
  constexpr std::int64_t kLarge = 200'000;
  const auto pool =
      pool_of({{{}, {{"odd", DType::kUint8, {kPageSize, 21}}, {"large", DType::kUint8, {kPageSize, kLarge}}}},
               {{}, {{"index_cache", DType::kUint8, {kPageSize * 132}}}}},
              kPageSize);
  pool->allocate(0, kPages, nullptr);
  const kernelgen_tensor* first = pool->tensors(0).at("odd").get();
  const std::int64_t page_bytes = first->strides[0];
  std::vector<std::uint8_t> expected(kPages * page_bytes);
  std::ranges::generate(expected, [random = std::minstd_rand(1)]() mutable { return random() >> 8; });
  write_device(first->data, expected.data(), expected.size());

  const std::vector<kv::TokenMove> moves = {{2, 1}, {3, 2}, {5, 3}, {12, 4}, {13, 5}, {14, 12}, {8, 6}};
  const auto move_rows = [&](int layer, const char* name, std::int64_t offset, std::int64_t row_bytes) {
    offset += static_cast<char*>(pool->tensors(layer).at(name).get()->data) - static_cast<char*>(first->data);
    const auto row = [&](int slot) {
      return &expected[slot / kPageSize * page_bytes + offset + slot % kPageSize * row_bytes];
    };
    for (const auto& [from, to] : moves) std::copy_n(row(from), row_bytes, row(to));
  };
  move_rows(0, "odd", 0, 21);
  move_rows(0, "large", 0, kLarge);
  move_rows(1, "index_cache", 0, 128);
  move_rows(1, "index_cache", kPageSize * 128, 4);

  const DeviceScope scope(pool->device());
  kv::Transfers transfers(*pool);
  transfers.prepare();
  taps() = {};
  taps().allocate.fail_after(0);
  transfers.move_tokens(0, moves, nullptr);
  EXPECT_EQ(taps().launch.calls, 4);
  EXPECT_EQ(taps().upload.calls, 1);
  EXPECT_EQ(taps().unpinned_bytes, 0);
  EXPECT_EQ(taps().waits(), 0);
  std::vector<std::uint8_t> actual(expected.size());
  read_device(actual.data(), first->data, actual.size());
  EXPECT_TRUE(actual == expected);

  taps() = {};
  transfers.move_tokens(0, moves, nullptr);
  EXPECT_EQ(taps().launch.calls, 2);
  kv::wait_for_device(*pool->device().driver);
}

TEST_F(KvTransfer, RefusesToMoveTokensThatHaveNoRows) {
  const auto pool = pool_of({{{}, {{"by_head", DType::kFp16, {2, 4, 8}}}}}, 4);
  const DeviceScope scope(pool->device());
  EXPECT_THAT(error_message(ErrorKind::kBadInput, [&] { kv::Transfers(*pool).check_movable(0); }),
              testing::HasSubstr("in by_head of layer 0"));
}

}  // namespace
}  // namespace kernelgen
