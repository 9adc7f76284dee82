// Streams, capture, graphs and events. Work runs when it is submitted, so only capture gives a stream any state.

#include "runtime/sim/driver/streams.h"

#include <atomic>
#include <optional>
#include <thread>
#include <vector>

#include "runtime/sim/driver/devices.h"
#include "runtime/sim/driver/entry_points.h"

namespace kernelgen::sim {
namespace {

struct Stream {
  static constexpr std::string_view kKind = "stream";
  const Device* device;
  bool blocking;  // waits for the legacy stream
};

struct Graph {
  static constexpr std::string_view kKind = "graph";
  std::vector<Work> nodes;
};

struct Event {
  static constexpr std::string_view kKind = "event";
  std::atomic<bool> captured = false;
};

// It says which captures may forbid this thread's calls.
thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

struct Capture {
  Stream stream;
  CUstreamCaptureMode mode;
  std::thread::id thread;
  std::optional<std::string> invalidated_by;
  Graph graph;

  bool is_strict_for_this_thread() const {
    return mode != CU_STREAM_CAPTURE_MODE_RELAXED && thread == std::this_thread::get_id();
  }
  bool forbids_waiting() const { return thread_mode != CU_STREAM_CAPTURE_MODE_RELAXED && is_strict_for_this_thread(); }
};

// Each thread has its own stream behind the one handle CU_STREAM_PER_THREAD.
using StreamKey = std::pair<CUstream, std::thread::id>;

StreamKey key_of(CUstream stream) {
  return {stream, stream == CU_STREAM_PER_THREAD ? std::this_thread::get_id() : std::thread::id{}};
}

struct Captures {
  ForkSafeMutex mutex;
  std::map<StreamKey, Capture> running;
};

using Streams = HandleTable<CUstream, Stream>;
using Graphs = HandleTable<CUgraph, const Graph>;
using Executables = HandleTable<CUgraphExec, const Graph>;
using Events = HandleTable<CUevent, Event>;

bool is_legacy(CUstream stream) { return stream == nullptr || stream == CU_STREAM_LEGACY; }

Stream resolve(CUstream stream) {
  if (is_legacy(stream) || stream == CU_STREAM_PER_THREAD) return {&current_device(), true};
  return *the<Streams>().get(stream);
}

template <class Predicate>
void invalidate_captures(CUresult code, std::string_view action, Predicate forbids) {
  const std::lock_guard lock(the<Captures>().mutex);
  bool any = false;
  for (auto& [key, capture] : the<Captures>().running) {
    if (!forbids(key, capture)) continue;
    if (!capture.invalidated_by) capture.invalidated_by = action;
    any = true;
  }
  if (any) fault(code, "{} is not allowed during stream capture", action);
}

void check_usable(CUstream stream) {
  const Device* device = resolve(stream).device;
  if (!is_legacy(stream)) return;
  invalidate_captures(
      CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, "using the legacy stream", [&](StreamKey, const Capture& capture) {
        return capture.stream.device == device && (capture.stream.blocking || capture.is_strict_for_this_thread());
      });
}

void check_valid(const Capture& capture) {
  if (!capture.invalidated_by) return;
  fault(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "the capture was invalidated by {}", *capture.invalidated_by);
}

bool add_to_capture(CUstream stream, const Work& work) {
  auto& [mutex, running] = the<Captures>();
  const std::lock_guard lock(mutex);
  const auto found = running.find(key_of(stream));
  if (found == running.end()) return false;
  check_valid(found->second);
  found->second.graph.nodes.push_back(work);
  return true;
}

void create_stream(CUstream* stream, unsigned flags) {
  required(stream) =
      the<Streams>().add(std::make_shared<Stream>(Stream{&current_device(), (flags & CU_STREAM_NON_BLOCKING) == 0}));
}

void destroy_stream(CUstream stream) {
  the<Streams>().remove(stream);
  const std::lock_guard lock(the<Captures>().mutex);
  the<Captures>().running.erase(key_of(stream));
}

void synchronize_stream(CUstream stream) {
  check_usable(stream);
  invalidate_captures(
      CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "synchronising a stream",
      [&](StreamKey key, const Capture& capture) { return key == key_of(stream) || capture.forbids_waiting(); });
}

void get_stream_id(CUstream stream, unsigned long long* id) {
  resolve(stream);
  required(id) = stream == CU_STREAM_PER_THREAD ? std::hash<std::thread::id>{}(std::this_thread::get_id())
                                                : std::bit_cast<U64>(is_legacy(stream) ? CU_STREAM_LEGACY : stream);
}

void synchronize_context() {
  const Device* const device = &current_device();
  invalidate_captures(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "synchronising the context",
                      [&](StreamKey, const Capture& capture) { return capture.stream.device == device; });
}

void get_capture_status(CUstream stream, CUstreamCaptureStatus* status) {
  const Device* device = resolve(stream).device;
  const std::lock_guard lock(the<Captures>().mutex);
  required(status) = CU_STREAM_CAPTURE_STATUS_NONE;
  for (const auto& [key, capture] : the<Captures>().running) {
    if (is_legacy(stream) && capture.stream.blocking && capture.stream.device == device) {
      fault(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, "the legacy stream is unusable while a blocking stream captures");
    }
    if (key != key_of(stream)) continue;
    *status = capture.invalidated_by ? CU_STREAM_CAPTURE_STATUS_INVALIDATED : CU_STREAM_CAPTURE_STATUS_ACTIVE;
  }
}

void begin_capture(CUstream stream, CUstreamCaptureMode mode) {
  if (is_legacy(stream)) fault(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "the legacy stream cannot be captured");
  const Capture capture{resolve(stream), mode, std::this_thread::get_id()};
  const std::lock_guard lock(the<Captures>().mutex);
  if (!the<Captures>().running.emplace(key_of(stream), capture).second) {
    fault(CUDA_ERROR_ILLEGAL_STATE, "the stream is capturing already");
  }
}

void end_capture(CUstream stream, CUgraph* graph) {
  required(graph) = nullptr;
  resolve(stream);
  const std::lock_guard lock(the<Captures>().mutex);
  const auto ended = the<Captures>().running.extract(key_of(stream));
  if (ended.empty()) fault(CUDA_ERROR_ILLEGAL_STATE, "the stream is not capturing");
  Capture& capture = ended.mapped();
  if (capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED && !capture.is_strict_for_this_thread()) {
    fault(CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD, "a capture must end on the thread that began it");
  }
  check_valid(capture);
  *graph = the<Graphs>().add(std::make_shared<const Graph>(std::move(capture.graph)));
}

void exchange_capture_mode(CUstreamCaptureMode* mode) { std::swap(required(mode), thread_mode); }

void instantiate_graph(CUgraphExec* executable, CUgraph graph, unsigned long long /*flags*/) {
  required(executable) = the<Executables>().add(the<Graphs>().get(graph));
}

void launch_graph(CUgraphExec executable, CUstream stream) {
  submit(stream, [graph = the<Executables>().get(executable)] {
    for (const Work& node : graph->nodes) node();
  });
}

void destroy_graph(CUgraph graph) { the<Graphs>().remove(graph); }
void destroy_executable(CUgraphExec executable) { the<Executables>().remove(executable); }

void create_event(CUevent* event, unsigned /*flags*/) {
  current_device();
  required(event) = the<Events>().add(std::make_shared<Event>());
}

void destroy_event(CUevent event) { the<Events>().remove(event); }

void record_event(CUevent event, CUstream stream) {
  check_usable(stream);
  the<Events>().get(event)->captured = add_to_capture(stream, [] {});
}

void synchronize_event(CUevent event) {
  const bool captured = the<Events>().get(event)->captured;
  invalidate_captures(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "synchronising an event",
                      [](StreamKey, const Capture& capture) { return capture.forbids_waiting(); });
  if (captured) fault(CUDA_ERROR_CAPTURED_EVENT, "the event was recorded during stream capture");
}

// A captured event would draw the stream into its capture, which is not simulated.
void wait_for_event(CUstream stream, CUevent event, unsigned /*flags*/) {
  check_usable(stream);
  const bool captured = the<Events>().get(event)->captured;
  const bool capturing = add_to_capture(stream, [] {});
  if (captured && !capturing)
    fault(CUDA_ERROR_NOT_SUPPORTED, "a capture that spreads to another stream is not simulated");
  if (captured) return;
  invalidate_captures(CUDA_ERROR_STREAM_CAPTURE_ISOLATION, "waiting for work outside the capture",
                      [&](StreamKey key, const Capture&) { return key == key_of(stream); });
}

void get_elapsed_time(float* /*milliseconds*/, CUevent /*start*/, CUevent /*end*/) {
  fault(CUDA_ERROR_NOT_SUPPORTED, "the simulator's time says nothing about a GPU's speed, so it is not reported");
}

}  // namespace

void submit(CUstream stream, const Work& work) {
  if (resolve(stream).device != &current_device()) {
    fault(CUDA_ERROR_INVALID_HANDLE, "the stream belongs to another context than the current one");
  }
  check_usable(stream);
  if (!add_to_capture(stream, work)) work();
}

void forbid_during_capture(std::string_view action) {
  invalidate_captures(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, action, [](StreamKey, const Capture& capture) {
    return capture.forbids_waiting() ||
           (capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL && thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL);
  });
}

void add_stream_functions(Driver& driver) {
  driver.stream_create = entry_point<create_stream>;
  driver.stream_destroy = entry_point<destroy_stream>;
  driver.context_synchronize = entry_point<synchronize_context>;
  driver.stream_synchronize = entry_point<synchronize_stream>;
  driver.stream_get_id = entry_point<get_stream_id>;
  driver.stream_wait_event = entry_point<wait_for_event>;
  driver.stream_is_capturing = entry_point<get_capture_status>;
  driver.stream_begin_capture = entry_point<begin_capture>;
  driver.stream_end_capture = entry_point<end_capture>;
  driver.exchange_capture_mode = entry_point<exchange_capture_mode>;
  driver.graph_instantiate = entry_point<instantiate_graph>;
  driver.graph_launch = entry_point<launch_graph>;
  driver.graph_destroy = entry_point<destroy_graph>;
  driver.graph_exec_destroy = entry_point<destroy_executable>;
  driver.event_create = entry_point<create_event>;
  driver.event_destroy = entry_point<destroy_event>;
  driver.event_record = entry_point<record_event>;
  driver.event_query = entry_point<synchronize_event>;  // all work is done by the time that anyone asks
  driver.event_synchronize = entry_point<synchronize_event>;
  driver.event_elapsed_time = entry_point<get_elapsed_time>;
}

}  // namespace kernelgen::sim
