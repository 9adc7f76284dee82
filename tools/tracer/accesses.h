// Traces the instructions that load and store, with their bank conflicts and their traffic.
#pragma once

#include <algorithm>

#include "tools/tracer/events.h"

namespace kernelgen::tracer {

class Accesses {
 public:
  Accesses(Running& now, Events& events, const Launch& launch, GlobalMemory& memory)
      : now_(now), events_(events), launch_(launch), memory_(memory), caches_(launch.l1_bytes) {}

  void load_constant(const Instruction& in, Mask lanes) {
    const Row places = now_.offsets(in.addresses[0]);
    load_words(in, lanes, [&](int lane, int offset) {
      return launch_.code.bank_word(in.addresses[0].bank, places[lane] + offset);
    });
  }

  void load_or_store(const Instruction& in, Mask lanes) {
    Row places = now_.offsets(in.addresses[0]);
    std::byte* bytes = shared_.data();
    const bool loads = in.opcode[0] == 'L';
    if (in.op == Op::kLocal) {
      now_.warp->local.resize(kWarpSize * kLocalBytes + 16);
      bytes = now_.warp->local.data();
      for (int lane = 0; lane < kWarpSize; ++lane) places[lane] = places[lane] % kLocalBytes + lane * kLocalBytes;
      now_.step.footprint.wavefronts = (in.bytes + 3) / 4;
    } else {
      now_.step.footprint.wavefronts = shared_wavefronts(places, lanes, in.bytes, loads);
    }
    if (loads) {
      return load_words(in, lanes, [&](int lane, int offset) {
        U32 word;
        std::memcpy(&word, bytes + places[lane] + offset, sizeof(word));
        return word;
      });
    }
    for (int offset = 0; offset < in.bytes; offset += 4) {
      const Row& words = stored_words(in, offset);
      for (const int lane : Members(lanes)) {
        std::byte* place = bytes + places[lane] + offset;
        in.bytes >= 4 ? std::memcpy(place, &words[lane], 4) : std::memcpy(place, &words[lane], in.bytes);
      }
    }
  }

  void update_shared(const Instruction& in, Mask lanes) {
    const Row places = now_.offsets(in.addresses[0]);
    now_.step.footprint.wavefronts = 2 * shared_wavefronts(places, lanes, 4, false);
    load_words(in, lanes, [&](int lane, int) {
      U32 old;
      std::memcpy(&old, &shared_[places[lane]], sizeof(old));
      const U32 operand = in.values.size() > 1 ? now_.row(in.values[1])[lane] : 1;
      const U32 updated = in.is(kOr) ? old | operand : old + operand;
      std::memcpy(&shared_[places[lane]], &updated, sizeof(updated));
      return old;
    });
  }

  void move_matrices(const Instruction& in) {
    const int matrices = in.opcode.ends_with(".4") ? 4 : in.opcode.ends_with(".2") ? 2 : 1;
    now_.step.footprint.wavefronts =
        shared_wavefronts(now_.offsets(in.addresses[0]), sim::low_bits(8 * matrices), 16, false);
    if (in.opcode[0] == 'L') now_.registers().clear(in.values[0].row, matrices, kAllLanes);
  }

  // An atomic finds the value that the tensor had.
  void load_global(const Instruction& in, Mask lanes) {
    if (points_to_shared(in, lanes)) return load_or_store(in, lanes);
    if (!in.predicates.empty() && in.op == Op::kLoadGlobal) lanes &= now_.registers().truth(in.predicates.back());
    if (lanes == 0) return;
    const Addresses addresses = now_.pointers(in.addresses[0]);
    count_read(in, addresses, lanes);
    if (memory_.holds_only_zeros(now_.step.tensor))
      return now_.registers().clear(in.values[0].row, (in.bytes + 3) / 4, lanes);
    now_.trace.is_blind |= memory_.is_unknown(addresses[first_of(lanes)]);
    load_words(in, lanes,
               [&](int lane, int offset) { return memory_.load(addresses[lane] + offset, std::min(in.bytes, 4)); });
  }

  void store_global(const Instruction& in, Mask lanes) {
    if (points_to_shared(in, lanes)) return load_or_store(in, lanes);
    const Addresses addresses = now_.pointers(in.addresses[0]);
    now_.step.tensor = memory_.tensor_at(addresses[first_of(lanes)]);
    const Footprint footprint = caches_.access(addresses, lanes, in.bytes, 0);
    now_.step.footprint = {footprint.wavefronts, footprint.sectors};
    now_.trace.work.written_bytes[now_.step.tensor] += footprint.sectors * kSectorBytes;
    now_.trace.work.busy_blocks = 1;
    if (!memory_.tensors()[now_.step.tensor].keeps_stores || in.opcode[0] == 'R') return;
    for (int offset = 0; offset < in.bytes; offset += 4) {
      for (const int lane : Members(lanes)) memory_.store(addresses[lane] + offset, stored_words(in, offset)[lane]);
    }
  }

  // Only metadata is worth copying. The predicate tells which lanes read, and the others write zeros.
  void copy(const Instruction& in, Mask lanes) {
    const Row places = now_.offsets(in.addresses[0]);
    const Addresses addresses = now_.pointers(in.addresses[1]);
    const Mask reading = in.predicates.empty() ? lanes : lanes & now_.registers().truth(in.predicates[0]);
    if (reading != 0) count_read(in, addresses, reading);
    now_.step.footprint.wavefronts =
        std::max<int>(now_.step.footprint.wavefronts, shared_wavefronts(places, lanes, in.bytes, false));
    if (reading == 0 || memory_.holds_only_zeros(now_.step.tensor)) return;
    for (const int lane : Members(lanes)) {
      for (int offset = 0; offset < in.bytes; offset += 4) {
        const U32 word = has(reading, lane) ? memory_.load(addresses[lane] + offset, 4) : 0;
        std::memcpy(&shared_[places[lane] + offset], &word, sizeof(word));
      }
    }
  }

  void prefetch(const Instruction& in, Mask lanes) {
    const Addresses addresses = now_.pointers(in.addresses[0]);
    now_.step.tensor = memory_.tensor_at(addresses[first_of(lanes)]);
    now_.step.event = now_.trace.fetches++;
    now_.step.footprint.wavefronts = caches_.access(addresses, lanes, 1, 0).wavefronts;
    for (const int lane : Members(lanes)) {
      now_.step.footprint.sectors +=
          caches_.prefetch(addresses[lane] / kLineBytes * kLineBytes, kLineBytes, now_.step.event);
    }
  }

  void copy_in_bulk(const Instruction& in) {
    const auto [address, bytes] = bulk_range(in);
    now_.step.tensor = memory_.tensor_at(address);
    now_.step.footprint.sectors = (bytes + kSectorBytes - 1) / kSectorBytes;
    if (in.op == Op::kBulkPrefetch) {
      now_.step.event = now_.trace.fetches++;
      now_.step.footprint.sectors = caches_.prefetch(address, bytes, now_.step.event);
    } else if (in.op == Op::kBulkStore) {
      now_.trace.work.written_bytes[now_.step.tensor] += bytes;
      now_.trace.work.busy_blocks = 1;
    } else {
      now_.trace.work.read_bytes[now_.step.tensor] += bytes;
      now_.step.footprint.follows = caches_.prefetch_of(address);
      now_.step.footprint.is_prefetched = now_.step.footprint.follows != 0;
      events_.complete_copy(now_.registers()[in.addresses[0].uniform.high][0], bytes);
    }
  }

 private:
  static constexpr U32 kLocalBytes = 4 << 10;

  // Among generic addresses, shared memory starts at 0.
  bool points_to_shared(const Instruction& in, Mask lanes) const {
    const bool is_generic = in.opcode.starts_with("LD.") || in.opcode.starts_with("ST.");
    return is_generic && now_.pointers(in.addresses[0])[first_of(lanes)] < kSharedBytes;
  }

  // word_at(lane, offset) gives the bytes at that offset from a lane's address.
  template <class WordAt>
  void load_words(const Instruction& in, Mask lanes, WordAt word_at) {
    const int unused = in.bytes < 4 ? 32 - 8 * in.bytes : 0;
    for (int offset = 0; offset < in.bytes; offset += 4) {
      Row words{};
      for (const int lane : Members(in.is_uniform ? kAllLanes : lanes)) {
        const U32 top = word_at(lane, offset) << unused;
        words[lane] = in.is(kSignExtended) ? static_cast<U32>(static_cast<S32>(top) >> unused) : top >> unused;
      }
      now_.registers().write(in.values[0].row + offset / 4, words, lanes);
    }
  }

  const Row& stored_words(const Instruction& in, int offset) {
    const int first = in.values[0].row;
    return now_.registers()[first == kZeroRow ? first : first + offset / 4];
  }

  void count_read(const Instruction& in, const Addresses& addresses, Mask lanes) {
    now_.step.tensor = memory_.tensor_at(addresses[first_of(lanes)]);
    now_.step.event = in.is(kBypassesL1) ? 0 : now_.trace.fetches++;
    now_.step.footprint = caches_.access(addresses, lanes, in.bytes, now_.step.event);
    now_.trace.work.read_bytes[now_.step.tensor] += now_.step.footprint.sectors * kSectorBytes;
  }

  // The first operand's registers hold the address in shared memory, the mbarrier of a load, and a box's coordinates.
  std::pair<U64, U32> bulk_range(const Instruction& in) {
    const int first = in.addresses[0].uniform.row;
    if (in.mentions("UBLK")) {
      const U64 address = now_.registers().pair(in.addresses[in.op == Op::kBulkLoad ? 1 : 0].uniform, 0);
      return {address, 16 * (now_.row(in.values[0])[0] & 0xffff)};
    }
    const auto map = std::ranges::find(launch_.maps, now_.row(in.addresses[1].uniform)[0], &TensorMap::offset);
    if (map == launch_.maps.end()) refuse("its tensor map is not in the kernel's argument");
    int coordinate = first + (in.op == Op::kBulkLoad ? 2 : in.op == Op::kBulkStore ? 1 : 0);
    U64 offset = 0;
    for (const U64 stride : map->byte_strides) offset += stride * now_.registers()[coordinate++][0];
    return {map->address + (offset & sim::low_bits(kTensorShift)), map->box_bytes};
  }

  Running& now_;
  Events& events_;
  const Launch& launch_;
  GlobalMemory& memory_;
  Caches caches_;
  std::vector<std::byte> shared_ = std::vector<std::byte>(kSharedBytes + 16);
};

}  // namespace kernelgen::tracer
