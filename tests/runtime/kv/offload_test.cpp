// Saving and restoring sequences. kv_offload_test.py pins the format.
#include <cstring>
#include <numeric>
#include <random>

#include "runtime/kv/transfer.h"
#include "support/hash.h"
#include "tests/runtime/kv/fixture.h"
#include "tools/reference/device_objects.h"

namespace kernelgen {
namespace {

using Bytes = std::vector<std::byte>;
using testing::HasSubstr;

constexpr kernelgen_kv_cache_options kLimits{.max_sequences = 4, .max_length = 100, .max_step_tokens = 100};

std::vector<std::int32_t> ids(std::size_t count) {
  std::vector<std::int32_t> values(count);
  std::iota(values.begin(), values.end(), 0);
  return values;
}

class KvOffload : public KvTest {
 protected:
  KvPool hybrid(std::int64_t granules = 3) {
    return {context, device, {paged(4), paged(4, 6), recurrent()}, 4, granules * kGranule};
  }

  // Writes 100 * layer + position for each new token, and the length as the state.
  static void extend(const KvCache& cache, std::int64_t sequence, std::int64_t tokens) {
    const auto start = static_cast<std::int32_t>(cache.length(sequence));
    cache.begin({{sequence, tokens}});
    for (const int layer : {0, 1}) {
      std::int32_t value = 100 * layer + start;
      for (const std::int32_t slot : values_of(cache.tensor(layer, "slot_mapping"))) {
        set_element(cache.tensor(layer, "value"), slot / 4, slot % 4, value++);
      }
    }
    set_element(cache.tensor(2, "value"), element(cache.tensor(2, "state_indices"), 0), 0, start + tokens);
    cache.commit();
  }

  Bytes saved(const KvCache& cache, std::int64_t sequence) const {
    Bytes bytes(cache.saved_size(sequence));
    cache.save(sequence, bytes.data(), bytes.size());
    const DeviceScope scope(tapped());
    kv::wait_for_device(*tapped().driver);
    return bytes;
  }

  static std::int64_t restore(const KvCache& cache, const Bytes& bytes) {
    return cache.restore(bytes.data(), bytes.size());
  }

  static void fill(const kernelgen_tensor* tensor, std::int64_t pages, unsigned seed) {
    std::vector<std::uint32_t> words(pages * tensor->strides[0] * tensor->dtype.bits / 32);
    std::ranges::generate(words, std::minstd_rand(seed));
    write_device(tensor->data, words.data(), std::span(words).size_bytes());
  }
};

TEST_F(KvOffload, AHybridSequenceGoesOnInAnotherPool) {
  const KvCache source(hybrid(), kLimits);
  const std::int64_t sequence = source.add(ids(16), "tenant");
  const std::int64_t neighbour = source.add();
  for (const std::int64_t tokens : {5, 4, 5}) {
    extend(source, sequence, tokens);
    extend(source, neighbour, 3);
  }
  const Bytes bytes = saved(source, sequence);

  const KvPool pool = hybrid(7);
  const KvCache cache(pool, kLimits);
  extend(cache, cache.add(), 2);
  const std::int64_t restored = restore(cache, bytes);
  EXPECT_EQ(cache.length(restored), 14);
  EXPECT_TRUE(saved(cache, restored) == bytes);
  cache.begin({{restored, 1}});
  for (const auto& [layer, first] : {std::pair(0, 0), {1, 8}}) {
    for (int position = 0; position < 14; ++position) {
      const std::int32_t page = element(cache.tensor(layer, "block_table"), 0, position / 4);
      ASSERT_EQ(page == -1, position < first);
      if (page == -1) continue;
      EXPECT_EQ(element(cache.tensor(layer, "value"), page, position % 4), 100 * layer + position);
    }
  }
  EXPECT_EQ(element(cache.tensor(2, "value"), element(cache.tensor(2, "state_indices"), 0)), 14);
  cache.commit();

  cache.clear();
  EXPECT_EQ(pool.usage().used_pages, 0);
  EXPECT_EQ(cache.length(cache.add(ids(20), "tenant")), 15);
  EXPECT_EQ(cache.length(cache.add(ids(20))), 0);
  EXPECT_EQ(cache.length(restore(cache, saved(cache, cache.add()))), 0);
}

TEST_F(KvOffload, ARestoredWindowRewindsOnlyAsFarAsItWasSaved) {
  const KvPool pool(context, device, {paged(4, 6)}, 4, kGranule);
  const KvCache source(pool, kLimits);
  step(source, {{source.add(), 19}});
  kernelgen_kv_cache_options limits = kLimits;
  limits.rewind_margin = 10;
  const KvCache cache(pool, limits);
  const std::int64_t restored = restore(cache, saved(source, 0));
  EXPECT_REFUSED(cache.rewind(restored, 16), "can go back only to 17");
  cache.rewind(restored, 17);
}

// A chunk ends inside a page, and the host sums the checksum on two threads.
TEST_F(KvOffload, AFullDeviceOnlyMakesForMoreCopies) {
  const KvPool pool(context, device, {paged(4, 0, 3'000'064)}, 4, 12 * kGranule);
  const KvCache cache(pool, kLimits);
  const std::int64_t sequence = cache.add();
  step(cache, {{sequence, 12}});
  fill(pool.tensor(0, "value"), 3, 1);
  Bytes bytes(cache.saved_size(sequence));
  taps() = {};
  taps().allocate.fail_after(0);
  cache.save(sequence, bytes.data(), bytes.size());
  EXPECT_EQ(taps().launch.calls, 9);
  EXPECT_EQ(taps().waits(), 0);
  EXPECT_EQ(taps().unpinned_bytes, 0);

  taps() = {};
  taps().allocate.fail_after(0);
  const std::int64_t restored = restore(cache, bytes);
  EXPECT_EQ(taps().launch.calls, 9);
  EXPECT_TRUE(saved(cache, restored) == bytes);
  EXPECT_EQ(taps().launch.calls, 10);
}

TEST_F(KvOffload, ManyPagesTakeFewCopies) {
  constexpr std::int64_t kPages = 33'000;
  constexpr std::int64_t kSize = 1;
  const kernelgen_kv_format format{"value", kInt32, 1, &kSize};
  const KvPool pool(context, device, {{.tensors = &format, .tensor_count = 1}}, 1, 5 * kGranule);
  const KvCache cache(pool, {.max_sequences = 2, .max_length = kPages, .max_step_tokens = kPages});
  step(cache, {{cache.add(), kPages}});
  fill(pool.tensor(0, "value"), kPages, 1);
  taps() = {};
  const std::int64_t restored = restore(cache, saved(cache, 0));
  EXPECT_EQ(taps().launch.calls, 4);
  EXPECT_LE(taps().upload.calls, 8);
  cache.begin({{restored, 0}});
  for (const std::int64_t entry : {std::int64_t{0}, kPages - 1}) {
    const std::int32_t page = element(cache.tensor(0, "block_table"), 0, entry);
    EXPECT_EQ(element(pool.tensor(0, "value"), page), element(pool.tensor(0, "value"), entry));
  }
  cache.abandon();
}

TEST_F(KvOffload, AnyDamageIsRefusedAndChangesNothing) {
  const KvPool pool = hybrid();
  const KvCache cache(pool, kLimits);
  extend(cache, cache.add(ids(9), "salt"), 9);
  const Bytes bytes = saved(cache, 0);
  cache.clear();
  const auto before = figures_of(pool.usage());
  for (std::size_t index = 0; index < bytes.size(); ++index) {
    Bytes damaged = bytes;
    damaged[index] ^= static_cast<std::byte>(1 << index % 8);
    EXPECT_REFUSED(restore(cache, damaged), index / 4 == 2 ? "has format version" : "damaged");
    EXPECT_REFUSED(cache.restore(bytes.data(), index), "cut short");
  }
  Bytes swapped = bytes;
  std::ranges::rotate(swapped.end() - 600, swapped.end() - 584, swapped.end() - 8);
  EXPECT_REFUSED(restore(cache, swapped), "checksum");
  Bytes longer = bytes;
  longer.emplace_back();
  EXPECT_REFUSED(restore(cache, longer), "too long");
  EXPECT_EQ(figures_of(pool.usage()), before);
  EXPECT_EQ(cache.add(), 1);
}

TEST_F(KvOffload, CountsThatDoNotAddUpAreRefusedWhateverTheHashes) {
  const KvCache cache(hybrid(), kLimits);
  extend(cache, cache.add(), 14);
  const Bytes bytes = saved(cache, 0);
  // The description ends with the length, three first pages, and the sizes of the salt and of the ids.
  const auto crafted = [&](int field, std::int64_t value) {
    constexpr std::size_t kDescription = 40;
    Bytes changed = bytes;
    std::uint64_t size = 0;
    std::memcpy(&size, &changed[24], sizeof size);
    std::memcpy(&changed[kDescription + size - (6 - field) * sizeof value], &value, sizeof value);
    const std::uint64_t hash = quick_hash({reinterpret_cast<const char*>(&changed[kDescription]), size});
    std::memcpy(&changed[32], &hash, sizeof hash);
    const std::uint64_t checksum = kv::checksum_of(std::span(changed).first(changed.size() - sizeof hash));
    std::memcpy(&changed[changed.size() - sizeof checksum], &checksum, sizeof checksum);
    return changed;
  };
  EXPECT_EQ(cache.length(restore(cache, crafted(0, 13))), 13);
  EXPECT_REFUSED(restore(cache, crafted(0, 17)), "its 17 tokens take");
  EXPECT_REFUSED(restore(cache, crafted(0, -1)), "its length is -1");
  EXPECT_REFUSED(restore(cache, crafted(1, 1)), "its first page in the full layers is 1");
  EXPECT_REFUSED(restore(cache, crafted(2, 3)), "window of 6 is 3, but must be from 0 to 2");
  EXPECT_REFUSED(restore(cache, crafted(3, 1)), "its first page in the recurrent layers");
  EXPECT_REFUSED(restore(cache, crafted(5, -4)), "ends too soon");
}

TEST_F(KvOffload, OtherLayersAreNamed) {
  const KvCache source(hybrid(), kLimits);
  const Bytes bytes = saved(source, source.add());
  const auto into = [&](const std::vector<kernelgen_kv_layer>& layers, const Bytes& given, std::int64_t page_size = 4) {
    restore(KvCache(KvPool(context, device, layers, page_size, 3 * kGranule), kLimits), given);
  };
  EXPECT_REFUSED(into({paged(4), paged(4, 7), recurrent()}, bytes),
                 R"(its layer 1 is "window 6; ballast int32 [32]; value int32 [4]", but the pool's is "window 7;)");
  EXPECT_REFUSED(into({paged(4), paged(4, 6), recurrent(384)}, bytes), R"("recurrent; ballast int32 [64];)");
  EXPECT_REFUSED(into({paged(4), paged(4, 6)}, bytes), "it has 3, but the pool has 2");
  EXPECT_REFUSED(into({paged(4), paged(4, 6), recurrent()}, bytes, 8), "its page_size is 4, but the pool's is 8");

  const Operator by_keys = context.load_json(R"({"op": "kda", "num_heads": 1, "head_dim": 32, "state_layout": "kv"})");
  const Operator by_values =
      context.load_json(R"({"op": "kda", "num_heads": 1, "head_dim": 32, "state_layout": "vk"})");
  const KvCache states(KvPool(context, device, {kv_layer(by_keys)}, 4, kGranule), kLimits);
  EXPECT_REFUSED(into({kv_layer(by_values)}, saved(states, states.add())), "state_layout=");
}

TEST_F(KvOffload, ARestoreThatDoesNotFitEvictsNothing) {
  const KvPool pool(context, device, {paged(4, 0, kGranule / 32)}, 4, kGranule);
  const KvCache cache(pool, {.max_sequences = 2, .max_length = 200, .max_step_tokens = 200});
  step(cache, {{cache.add(), 16}});
  const Bytes bytes = saved(cache, 0);
  step(cache, {{0, 100}, {cache.add(ids(8)), 8}});
  EXPECT_REFUSED(restore(cache, bytes), "its max_sequences");
  cache.remove(1);
  const auto before = figures_of(pool.usage());
  EXPECT_THAT(failure_of(KERNELGEN_OUT_OF_MEMORY, [&] { restore(cache, bytes); }),
              HasSubstr("4 in the full layers, which have 3 free or evictable"));
  EXPECT_REFUSED(restore(KvCache(pool, {.max_sequences = 1, .max_length = 15, .max_step_tokens = 1}), bytes),
                 "has 16 tokens, but max_length is 15");
  EXPECT_EQ(figures_of(pool.usage()), before);

  cache.rewind(0, 112);
  taps().upload.fail_after(0);
  failure_of(KERNELGEN_DEVICE_FAILED, [&] { restore(cache, bytes); });
  EXPECT_EQ(pool.usage().used_pages, 28);
  EXPECT_EQ(restore(cache, bytes), 2);
}

TEST_F(KvOffload, NeitherRunsAtTheWrongTime) {
  const KvCache cache(hybrid(), kLimits);
  extend(cache, cache.add(), 5);
  const Bytes bytes = saved(cache, 0);
  Bytes out(bytes.size());
  EXPECT_REFUSED(cache.save(0, out.data(), out.size() - 1), "but the destination has");
  EXPECT_REFUSED(cache.save(0, nullptr, out.size()), "to is null");
  EXPECT_REFUSED(cache.saved_size(1), "unknown sequence 1");

  const Driver& driver = *tapped().driver;
  const DeviceScope scope(tapped());
  const harness::Stream stream(driver);
  const harness::CapturedGraph graph(stream, [&] {
    EXPECT_REFUSED(cache.save(0, out.data(), out.size(), stream.get()), "being captured");
    EXPECT_REFUSED(cache.restore(bytes.data(), bytes.size(), stream.get()), "being captured");
  });

  cache.begin({{0, 1}}, {.flags = KERNELGEN_KV_STEP_STATE_IN_PLACE});
  EXPECT_REFUSED(cache.save(0, out.data(), out.size()), "while a step is open");
  EXPECT_REFUSED(restore(cache, bytes), "while a step is open");
  cache.abandon();
  EXPECT_REFUSED(cache.save(0, out.data(), out.size()), "lost its recurrent state");
  EXPECT_TRUE(out == Bytes(out.size()));
}

}  // namespace
}  // namespace kernelgen
