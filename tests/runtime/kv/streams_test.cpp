// When a pool waits for the device. Python's kv_gpu_test.py shows on a GPU that such a wait orders the work.

#include <optional>
#include <thread>

#include "tests/kernels/rig.h"
#include "tests/runtime/kv/fixture.h"

namespace kernelgen {
namespace {

constexpr kernelgen_kv_cache_options kSmall{.max_sequences = 4, .max_length = 100, .max_step_tokens = 64};

class KvStreamsTest : public KvTest {
 protected:
  KvPool new_pool() { return {context, device, {paged(4, 0, kMebibyte)}, 4, 4 * kGranule}; }

  static void step(const KvCache& cache, CUstream stream) {
    cache.begin({}, {.stream = stream});
    cache.commit();
  }

  template <class Action>
  static std::int64_t waits_of(Action action) {
    const std::int64_t before = taps().waits();
    action();
    return taps().waits() - before;
  }

  const Driver& driver = *tapped().driver;
  DeviceScope scope{tapped()};
  harness::Stream first{driver};
  harness::Stream second{driver};
};

TEST_F(KvStreamsTest, EachChangeOfStreamWaitsOnce) {
  const KvPool pool = new_pool();
  const KvCache cache(pool, kSmall);
  EXPECT_EQ(waits_of([&] { step(cache, first.get()); }), 0);
  EXPECT_EQ(waits_of([&] { pool.allocate(0, 1, first.get()); }), 0);
  EXPECT_EQ(waits_of([&] { pool.allocate(0, 1, second.get()); }), 1);
  EXPECT_EQ(waits_of([&] { pool.copy(0, {0}, {1}, first.get()); }), 1);
  EXPECT_EQ(waits_of([&] { step(cache, second.get()); }), 1);
  EXPECT_EQ(waits_of([&] { step(cache, second.get()); }), 0);
  EXPECT_EQ(waits_of([&] { pool.use_stream(nullptr); }), 1);
  EXPECT_EQ(waits_of([&] { pool.use_stream(CU_STREAM_LEGACY); }), 0);
}

TEST_F(KvStreamsTest, TheLastStreamMayBeGone) {
  const KvPool pool = new_pool();
  pool.allocate(0, 1, harness::Stream(driver).get());
  EXPECT_EQ(waits_of([&] { pool.allocate(0, 1, harness::Stream(driver).get()); }), 1);
}

TEST_F(KvStreamsTest, EachThreadHasItsOwnDefaultStream) {
  const KvPool pool = new_pool();
  pool.use_stream(CU_STREAM_PER_THREAD);
  EXPECT_EQ(waits_of([&] { pool.use_stream(CU_STREAM_PER_THREAD); }), 0);
  EXPECT_EQ(waits_of([&] { std::thread([&] { pool.use_stream(CU_STREAM_PER_THREAD); }).join(); }), 1);
}

// The first step's layers may be queued after the second began, and its pages may then go to the second cache.
TEST_F(KvStreamsTest, StepsThatOverlapOnTwoStreamsAreOrderedWhenTheyEnd) {
  const KvPool pool = new_pool();
  const KvCache early(pool, kSmall);
  const KvCache late(pool, kSmall);
  early.begin({}, {.stream = first.get()});
  step(late, second.get());
  early.commit();
  EXPECT_EQ(waits_of([&] { step(late, second.get()); }), 1);
  EXPECT_EQ(waits_of([&] { step(late, second.get()); }), 0);
}

TEST_F(KvStreamsTest, ACapturingStreamIsLeftAlone) {
  const KvPool pool = new_pool();
  pool.allocate(0, 2, first.get());
  const CapturedGraph graph(second, [&] { pool.copy(0, {0}, {1}, second.get()); });
  pool.use_stream(first.get());
  EXPECT_EQ(taps().waits(), 0);
}

TEST_F(KvStreamsTest, DestroyingWaits) {
  std::optional<KvPool> pool = new_pool();
  EXPECT_EQ(waits_of([&] { KvCache(*pool, kSmall).add(); }), 1);
  EXPECT_EQ(waits_of([&] { pool.reset(); }), 1);
  EXPECT_EQ(taps().unmap.calls, taps().map.calls);
}

TEST_F(KvStreamsTest, DestroyingIsPutOffWhileABlockingStreamIsCaptured) {
  std::optional<KvPool> pool = new_pool();
  std::optional<KvCache> cache(std::in_place, *pool, kSmall);
  cache->begin({{cache->add(), 5}});
  CUstream blocking = nullptr;
  CUgraph graph = nullptr;
  ASSERT_EQ(driver.stream_create(&blocking, CU_STREAM_DEFAULT), CUDA_SUCCESS);
  ASSERT_EQ(driver.stream_begin_capture(blocking, CU_STREAM_CAPTURE_MODE_GLOBAL), CUDA_SUCCESS);
  const std::int64_t unmapped = taps().unmap.calls;
  cache.reset();
  EXPECT_EQ(pool->usage().used_pages, 0);
  pool.reset();
  EXPECT_EQ(taps().waits(), 0);
  EXPECT_EQ(taps().unmap.calls, unmapped);
  ASSERT_EQ(driver.stream_end_capture(blocking, &graph), CUDA_SUCCESS);
  driver.graph_destroy(graph);
  driver.stream_destroy(blocking);

  new_pool();
  EXPECT_EQ(taps().unmap.calls, taps().map.calls);
}

TEST_F(KvStreamsTest, DestroyingIsPutOffWhileTheNamedStreamIsCaptured) {
  const KvPool kept = new_pool();
  KvPool pool = new_pool();
  KvCache cache(pool, kSmall);
  kept.allocate(0, 2, first.get());
  const CapturedGraph graph(first, [&] {
    cache.destroy_on(first.get());
    pool.destroy_on(first.get());
    kept.copy(0, {0}, {1}, first.get());
    EXPECT_REFUSED(kept.trim(first.get()), "while the stream is being captured");
  });
  const std::int64_t unmapped = taps().unmap.calls;
  EXPECT_EQ(waits_of([&] { kept.use_stream(first.get()); }), 1);
  EXPECT_GT(taps().unmap.calls, unmapped);
}

TEST_F(KvStreamsTest, NothingIsUnmappedIfAnUnseenCaptureDefeatsTheWait) {
  std::optional<KvPool> pool = new_pool();
  const std::int64_t unmapped = taps().unmap.calls;
  taps().context_wait.failure = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  taps().context_wait.fail_after(0);
  pool.reset();
  EXPECT_EQ(taps().unmap.calls, unmapped);
  new_pool();
  EXPECT_EQ(taps().unmap.calls, taps().map.calls);
}

TEST_F(KvStreamsTest, StepsThatGrowThePoolDoNotHarmAnotherStreamsCapture) {
  const KvPool pool = new_pool();
  const KvCache cache(pool, kSmall);
  step(cache, first.get());
  const CapturedGraph graph(second, [&] {
    for (int steps = 0; steps < 6; ++steps) step(cache, first.get());
    cache.begin({{cache.add(), 20}}, {.stream = first.get()});
  });
  EXPECT_EQ(pool.usage().growths, 1);
}

}  // namespace
}  // namespace kernelgen
