#include <thread>

#include "tests/runtime/sim/rig.h"

namespace kernelgen::sim {
namespace {

using testing::Each;
using testing::HasSubstr;
using Use = DeclaredBuffer::Use;

class SimDriver : public testing::Test {
 protected:
  CUresult launch(CUfunction function, U64 in, U64 out, CUstream stream = nullptr, U32 blocks = 1) const {
    std::array<void*, 2> arguments = {&in, &out};
    return api.launch_kernel(function, blocks, 1, 1, 1, 1, 1, 0, stream, arguments.data(), nullptr);
  }

  CUresult launch_shape(CUfunction function, std::array<U32, 6> size, U32 shared_bytes = 0) const {
    U64 unused = 0;
    std::array<void*, 2> arguments = {&unused, &unused};
    return api.launch_kernel(function, size[0], size[1], size[2], size[3], size[4], size[5], shared_bytes, nullptr,
                             arguments.data(), nullptr);
  }

  U64 allocate(std::size_t bytes) const {
    CUdeviceptr address = 0;
    must(api.memory_allocate(&address, bytes));
    return address;
  }

  CUstream capturing_stream(CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL) const {
    CUstream stream = nullptr;
    must(api.stream_create(&stream, CU_STREAM_NON_BLOCKING));
    must(api.stream_begin_capture(stream, mode));
    return stream;
  }

  CUgraphExec finish_capture(CUstream stream) const {
    CUgraph graph = nullptr;
    CUgraphExec executable = nullptr;
    must(api.stream_end_capture(stream, &graph));
    must(api.graph_instantiate(&executable, graph, 0));
    must(api.graph_destroy(graph));
    return executable;
  }

  void expect_fault(CUresult actual, CUresult expected, const std::string& story) const {
    EXPECT_EQ(actual, expected) << story;
    EXPECT_THAT(api.describe_fault(), HasSubstr(story));
    const char* text = nullptr;
    EXPECT_EQ(api.get_error_string(actual, &text), CUDA_SUCCESS);
  }

  static U32& word_at(U64 address) { return *reinterpret_cast<U32*>(host_pointer(address)); }

  const Driver& api = driver();
  ScopedDevice device;
  // *out = *in + 1
  CUfunction increment =
      load_function(Snippet{"ld.global.u32 %r0, [%in]; add.u32 %r0, %r0, 1; st.global.u32 [%out], %r0;"}.ptx());
};

TEST_F(SimDriver, FillsEveryEntry) {
#define KERNELGEN_EXPECT_FILLED(member, symbol, version) EXPECT_TRUE(api.member != nullptr) << #symbol;
  KERNELGEN_DRIVER_FUNCTIONS(KERNELGEN_EXPECT_FILLED)
  EXPECT_TRUE(api.is_simulator());
}

TEST_F(SimDriver, DevicesDescribeTheirTarget) {
  const int ordinal = device_ordinal(parse_target("sm_86"), 20);
  EXPECT_EQ(device_ordinal(parse_target("sm_86"), 20), ordinal);
  EXPECT_NE(device_ordinal(parse_target("sm_86"), 21), ordinal);
  for (const auto& [attribute, expected] : {std::pair{CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 6},
                                            {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 20},
                                            {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 101'376}}) {
    int value = 0;
    must(api.device_get_attribute(&value, attribute, ordinal));
    EXPECT_EQ(value, expected);
  }
  CUdevice missing = 0;
  expect_fault(api.device_get(&missing, 1000), CUDA_ERROR_INVALID_DEVICE, "no simulated device 1000");
}

TEST_F(SimDriver, ContextsBelongToThreadsAndOwnModules) {
  std::thread([&] {
    CUdevice current = 0;
    unsigned long long id = 0;
    EXPECT_EQ(api.context_get_device(&current), CUDA_ERROR_INVALID_CONTEXT);
    EXPECT_EQ(api.context_get_id(nullptr, &id), CUDA_ERROR_INVALID_CONTEXT);
  }).join();
  const ScopedDevice other("sm_86");
  expect_fault(launch(increment, 0, 0), CUDA_ERROR_INVALID_HANDLE, "another context");
}

TEST_F(SimDriver, RefusesModulesThatTheDeviceCannotRun) {
  const ScopedDevice other("sm_86");
  CUmodule module = nullptr;
  expect_fault(api.module_load_data(&module, Snippet{.target = "sm_89"}.ptx().c_str()), CUDA_ERROR_NO_BINARY_FOR_GPU,
               "sm_89");
  EXPECT_EQ(api.module_load_data(&module, Snippet{.target = "sm_80"}.ptx().c_str()), CUDA_SUCCESS);
  const std::string header = ".version 9.0 .target sm_80 .address_size 64 .entry test(.param .b8 block";
  expect_fault(api.module_load_data(&module, (header + "[4097]) {}").c_str()), CUDA_ERROR_INVALID_PTX,
               "4097 bytes of arguments");
  EXPECT_EQ(api.module_load_data(&module, (header + "[4096]) {}").c_str()), CUDA_SUCCESS);
}

TEST_F(SimDriver, EnforcesLaunchLimits) {
  constexpr CUresult kInvalid = CUDA_ERROR_INVALID_VALUE;
  CUfunction plain = load_function(Snippet{}.ptx());
  CUfunction bounded = load_function(Snippet{.directives = ".maxntid 64, 2"}.ptx());
  CUfunction fixed = load_function(Snippet{.directives = ".reqntid 64"}.ptx());
  expect_fault(launch_shape(plain, {1, 65536, 1, 1, 1, 1}), kInvalid, "the grid is (1, 65536, 1)");
  expect_fault(launch_shape(plain, {0, 1, 1, 1, 1, 1}), kInvalid, "the grid is (0, 1, 1)");
  expect_fault(launch_shape(plain, {1, 1, 1, 33, 32, 1}), kInvalid, "1056 threads; the limit is 1024");
  expect_fault(launch_shape(bounded, {1, 1, 1, 129, 1, 1}), kInvalid, "129 threads; the limit is 128");
  expect_fault(launch_shape(fixed, {1, 1, 1, 32, 2, 1}), kInvalid, "requires (64, 1, 1)");
  must(launch_shape(plain, {1, 65535, 1, 1, 1, 1}));
  must(launch_shape(plain, {1, 1, 1, 32, 32, 1}));
  must(launch_shape(bounded, {1, 1, 1, 128, 1, 1}));
  must(launch_shape(fixed, {1, 1, 1, 64, 1, 1}));
}

TEST_F(SimDriver, LargeSharedMemoryNeedsTheOptIn) {
  constexpr int kRoom = 166'912 - 8192;
  CUfunction function = load_function(Snippet{.body = formatted("st.shared.u8 [dynamic+{}], 1;", kRoom - 1),
                                              .module_variables = ".extern .shared .align 16 .b8 dynamic[];"}
                                          .ptx());
  const auto opt_in = [&](int bytes) {
    return api.function_set_attribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, bytes);
  };
  expect_fault(launch_shape(function, {1, 1, 1, 1, 1, 1}, kRoom), CUDA_ERROR_INVALID_VALUE, "the limit is 40960");
  expect_fault(opt_in(kRoom + 1), CUDA_ERROR_INVALID_VALUE, "room for 158720");
  must(opt_in(kRoom));
  expect_fault(launch_shape(function, {1, 1, 1, 1, 1, 1}, kRoom - 1), CUDA_ERROR_ILLEGAL_ADDRESS,
               "out-of-bounds shared");
  must(launch_shape(function, {1, 1, 1, 1, 1, 1}, kRoom));
}

TEST_F(SimDriver, AllocationsArePoisonedAndBounded) {
  const U64 memory = allocate(8);
  EXPECT_EQ(word_at(memory), 0x7fff'7fffU);
  expect_fault(launch(increment, memory, memory + 8), CUDA_ERROR_ILLEGAL_ADDRESS,
               "offset 8 of an allocation (8 bytes)");
  expect_fault(api.memory_set_async(memory, 0, 9, nullptr), CUDA_ERROR_INVALID_VALUE, "not all allocated");
  must(api.memory_set_async(memory, 1, 4, CU_STREAM_PER_THREAD));
  must(launch(increment, memory, memory + 4, CU_STREAM_LEGACY));
  U32 result = 0;
  must(api.copy_to_host_async(&result, memory + 4, 4, nullptr));
  EXPECT_EQ(result, 0x01010102U);
  must(api.memory_free(memory));
  EXPECT_EQ(launch(increment, memory, memory), CUDA_ERROR_ILLEGAL_ADDRESS);
  EXPECT_EQ(api.memory_free(memory), CUDA_ERROR_INVALID_VALUE);
  CUdeviceptr huge = 0;
  EXPECT_EQ(api.memory_allocate(&huge, U64{1} << 60), CUDA_ERROR_OUT_OF_MEMORY);
}

TEST_F(SimDriver, AnyOneOfOverlappingBuffersAllowsAnAccess) {
  const std::vector<U32> memory(8);
  const U64 base = device_address(memory.data());
  api.declare_buffers(
      std::array{DeclaredBuffer{"whole", base, 32, Use::kRead}, DeclaredBuffer{"part", base + 8, 8, Use::kWrite}});
  must(launch(increment, base + 28, base + 12));
  expect_fault(launch(increment, base, base + 16), CUDA_ERROR_ILLEGAL_ADDRESS, "offset 16 of whole");
  // Block 1 writes what block 0 read through the read-only view.
  CUfunction racing =
      load_function(Snippet{"setp.eq.u32 %p0, %block, 0; ld.global.u32 %r0, [%in]; ld.global.u32 %r0, [%in+8]; @!%p0 "
                            "st.global.u32 [%out], 1;"}
                        .ptx());
  expect_fault(launch(racing, base, base + 8, nullptr, 2), CUDA_ERROR_LAUNCH_FAILED, "race between blocks");
}

TEST_F(SimDriver, SparseMappings) {
  constexpr U64 kSpan = U64{64} << 30;
  const CUmemAllocationProp properties{.type = CU_MEM_ALLOCATION_TYPE_PINNED};
  const CUmemAccessDesc access{.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  std::size_t page = 0;
  CUdeviceptr base = 0;
  CUmemGenericAllocationHandle physical = 0;
  must(api.mapping_granularity(&page, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM));
  must(api.address_reserve(&base, kSpan, 0, 0, 0));
  must(api.physical_create(&physical, page, &properties, 0));
  const U64 far = base + kSpan - page;
  for (const U64 address : {U64{base}, far}) must(api.memory_map(address, page, 0, physical, 0));
  must(api.physical_release(physical));
  must(api.memory_set_access(base, page, &access, 1));
  api.declare_buffers(std::array{DeclaredBuffer{"cache", base, kSpan, Use::kScratch}});
  expect_fault(launch(increment, base, far), CUDA_ERROR_ILLEGAL_ADDRESS, "unmapped memory: write");
  must(api.memory_set_access(far, page, &access, 1));
  word_at(base) = 41;
  must(launch(increment, base, far + 4));
  EXPECT_EQ(word_at(base + 4), 42U);
  expect_fault(launch(increment, base + page, far), CUDA_ERROR_ILLEGAL_ADDRESS, "offset 2097152 of cache");
  EXPECT_EQ(api.address_free(base, kSpan), CUDA_ERROR_INVALID_VALUE);
  for (const U64 address : {U64{base}, far}) must(api.memory_unmap(address, page));
  expect_fault(launch(increment, base, far), CUDA_ERROR_ILLEGAL_ADDRESS, "unmapped memory: read");
  must(api.address_free(base, kSpan));
}

TEST_F(SimDriver, GraphsKeepTheirArgumentsAndBuffersAndPoisonScratchAgain) {
  std::vector<U32> memory = {5, 0, 0, 0};
  const U64 base = device_address(memory.data());
  CUstream stream = capturing_stream();
  api.declare_buffers(
      std::array{DeclaredBuffer{std::string("the counter, with a name that is soon gone"), base, 4, Use::kWrite},
                 DeclaredBuffer{"scratch", base + 4, 8, Use::kScratch}});
  must(launch(increment, base, base + 4, stream));
  must(launch(increment, base + 4, base, stream));
  api.declare_buffers({});
  must(api.copy_on_device_async(base + 12, base, 4, stream));
  CUgraphExec graph = finish_capture(stream);
  EXPECT_EQ(memory, (std::vector<U32>{5, 0, 0, 0}));
  must(api.graph_launch(graph, stream));
  memory[2] = 0;
  must(api.graph_launch(graph, nullptr));
  EXPECT_EQ(memory, (std::vector<U32>{9, 8, 0x7fff'7fff, 9}));
  must(api.graph_exec_destroy(graph));
  EXPECT_EQ(api.graph_launch(graph, stream), CUDA_ERROR_INVALID_HANDLE);
  must(api.stream_destroy(stream));
  expect_fault(api.stream_synchronize(stream), CUDA_ERROR_INVALID_HANDLE, "not the handle of a simulated stream");
}

TEST_F(SimDriver, ForbiddenCallsInvalidateACapture) {
  CUdeviceptr address = 0;
  CUmodule module = nullptr;
  const std::vector<std::pair<std::string, std::function<CUresult(CUstream)>>> calls = {
      {"synchronising a stream", api.stream_synchronize},
      {"synchronising the context", [&](CUstream) { return api.context_synchronize(); }},
      {"allocating memory", [&](CUstream) { return api.memory_allocate(&address, 4); }},
      {"loading a module", [&](CUstream) { return api.module_load_data(&module, Snippet{}.ptx().c_str()); }},
      {"using the legacy stream", [&](CUstream) { return launch(increment, 0, 0); }},
  };
  for (const auto& [name, call] : calls) {
    CUstream stream = capturing_stream();
    EXPECT_NE(call(stream), CUDA_SUCCESS) << name;
    CUstreamCaptureStatus status{};
    must(api.stream_is_capturing(stream, &status));
    EXPECT_EQ(status, CU_STREAM_CAPTURE_STATUS_INVALIDATED);
    CUgraph graph = nullptr;
    expect_fault(api.stream_end_capture(stream, &graph), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, name);
    must(api.stream_synchronize(stream));
  }
}

TEST_F(SimDriver, OnlyAGlobalCaptureBindsOtherThreads) {
  for (const CUstreamCaptureMode mode : {CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, CU_STREAM_CAPTURE_MODE_GLOBAL}) {
    CUstream stream = capturing_stream(mode);
    std::thread([&] {
      const ScopedDevice same;
      CUdeviceptr address = 0;
      EXPECT_EQ(api.memory_allocate(&address, 4) == CUDA_SUCCESS, mode == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
      api.memory_free(address);
    }).join();
    must(api.stream_destroy(stream));
  }
}

TEST_F(SimDriver, KernelsReachPinnedMemoryOnlyIfItIsMappedForThem) {
  U32 input = 41;
  api.declare_buffers(std::array{DeclaredBuffer{"input", device_address(&input), 4, Use::kRead}});
  void* memory = nullptr;
  must(api.host_allocate(&memory, 4, 0));
  EXPECT_EQ(launch(increment, device_address(&input), device_address(memory)), CUDA_ERROR_ILLEGAL_ADDRESS);
  must(api.host_free(memory));
  must(api.host_allocate(&memory, 4, CU_MEMHOSTALLOC_DEVICEMAP));
  must(launch(increment, device_address(&input), device_address(memory)));
  EXPECT_EQ(word_at(device_address(memory)), 42U);
  must(api.host_free(memory));
  api.declare_buffers({});
}

TEST_F(SimDriver, ARelaxedThreadMayAllocateButACaptureCannotWaitForOutsideWork) {
  CUevent event = nullptr;
  must(api.event_create(&event, 0));
  must(api.event_record(event, nullptr));
  must(api.stream_wait_event(nullptr, event, 0));
  CUstream stream = capturing_stream();
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  must(api.exchange_capture_mode(&mode));
  EXPECT_EQ(mode, CU_STREAM_CAPTURE_MODE_GLOBAL);
  must(api.memory_free(allocate(4)));
  must(api.event_query(event));
  expect_fault(api.stream_wait_event(stream, event, 0), CUDA_ERROR_STREAM_CAPTURE_ISOLATION, "outside the capture");
  must(api.exchange_capture_mode(&mode));
  must(api.stream_destroy(stream));
  must(api.event_destroy(event));
}

TEST_F(SimDriver, EventsGiveNoTime) {
  CUevent event = nullptr;
  float milliseconds = 0;
  must(api.event_create(&event, 0));
  must(api.event_record(event, nullptr));
  must(api.event_synchronize(event));
  EXPECT_EQ(api.event_elapsed_time(&milliseconds, event, event), CUDA_ERROR_NOT_SUPPORTED);
  must(api.event_destroy(event));
}

TEST_F(SimDriver, ThreadsLaunchAtOnceWithTheirOwnCounters) {
  std::vector<U32> totals(4);
  std::vector<std::jthread> threads;
  threads.reserve(totals.size());
  for (U32& total : totals) {
    threads.emplace_back([this, address = device_address(&total)] {
      const ScopedDevice same;
      api.declare_buffers(std::array{DeclaredBuffer{"total", address, 4, Use::kWrite}});
      for (int round = 0; round < 100; ++round) EXPECT_EQ(launch(increment, address, address), CUDA_SUCCESS);
      EXPECT_EQ(take_counters().launches, 100U);
    });
  }
  threads.clear();
  EXPECT_THAT(totals, Each(100U));
}

}  // namespace
}  // namespace kernelgen::sim
