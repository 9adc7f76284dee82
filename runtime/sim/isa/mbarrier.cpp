// Operations on mbarriers. A cluster is one block, so its shared memory is the block's.

#include "runtime/sim/fault.h"
#include "runtime/sim/isa/memory_operands.h"
#include "runtime/sim/machine/block.h"

namespace kernelgen::sim {
namespace {

struct Place {
  Space space;
  U64 offset;

  // Calls `visit` with each mbarrier and the lanes that name it.
  template <class Visitor>
  void for_each(Warp& warp, Operand base, Mask lanes, Visitor visit) const {
    const Lanes<U64> addresses = addresses_of(warp, base, offset);
    while (lanes != 0) {
      const U64 address = addresses[first_of(lanes)];
      Mask group = 0;
      for (const int lane : Members(lanes)) group |= addresses[lane] == address ? bit(lane) : 0;
      visit(warp.block().mbarriers().initialised_at(warp, group, space, address), group);
      lanes &= ~group;
    }
  }
};

Place take_place(Decoder& decoder, bool may_be_remote = false) {
  decoder.type({"b64"});
  decoder.set_role(Role::kAsynchronous);
  const bool shared =
      !decoder.accept_any({"shared", "shared::cta"}).empty() || (may_be_remote && decoder.accept("shared::cluster"));
  const Space space = shared ? Space::kShared : Space::kGeneric;
  return {space, decoder.address(space)};
}

// Whether the operation orders memory.
bool take_semantics(Decoder& decoder, std::string_view usual) {
  const std::string_view semantics = decoder.accept_any({usual, "relaxed"});
  if (!semantics.empty()) decoder.choose({"cta", "cluster"});
  return semantics != "relaxed";
}

void decode_init(Decoder& decoder) {
  const Place place = take_place(decoder);
  decoder.source(32);
  decoder.emit(Action::plain([place](Warp& warp, const Operand* operands, Mask lanes) {
    for (const int lane : Members(lanes)) {
      const U64 address = warp.registers().read_lane(operands[0], lane) + place.offset;
      warp.block()
          .mbarriers()
          .at(warp, lane, place.space, address)
          .init(warp, lane, warp.registers().row(operands[1])[lane]);
    }
  }));
}

void decode_invalidate(Decoder& decoder) {
  decoder.emit(Action::plain([place = take_place(decoder)](Warp& warp, const Operand* operands, Mask lanes) {
    for (const int lane : Members(lanes)) {
      place.for_each(warp, operands[0], bit(lane), [&](Mbarrier& barrier, Mask) { barrier.invalidate(warp, lane); });
    }
  }));
}

// The lanes signal together. If the phase completes before the last of them, the rest signal the next one.
template <class Change>
void signal_each(Warp& warp, Mbarrier& barrier, Mask lanes, bool releases, Change change) {
  std::optional<U32> signalled;
  for (const int lane : Members(lanes)) {
    if (signalled != barrier.phase()) barrier.signal(warp, lanes & (kAllLanes << lane), releases);
    signalled = barrier.phase();
    change(lane);
  }
}

void decode_expect(Decoder& decoder) {
  decoder.needs(90);
  take_semantics(decoder, "relaxed");
  const Place place = take_place(decoder, true);
  decoder.source(32);
  decoder.emit(Action::plain([place](Warp& warp, const Operand* operands, Mask lanes) {
    place.for_each(warp, operands[0], lanes, [&](Mbarrier& barrier, Mask group) {
      signal_each(warp, barrier, group, false,
                  [&](int lane) { barrier.add_bytes(lane, warp.registers().row(operands[1])[lane]); });
    });
  }));
}

// The operands are the state, the address, and the count or the bytes to expect.
struct Arrive {
  Place place;
  bool releases;
  bool expects_bytes;

  void operator()(Warp& warp, const Operand* operands, Mask lanes) const {
    place.for_each(warp, operands[1], lanes, [&](Mbarrier& barrier, Mask group) {
      const U32 phase = barrier.phase();
      signal_each(warp, barrier, group, releases, [&](int lane) {
        const U32 amount = warp.registers().row(operands[2])[lane];
        if (expects_bytes) barrier.add_bytes(lane, amount);
        barrier.arrive(lane, expects_bytes ? 1 : amount);
      });
      warp.registers().fill(operands[0], phase, group);
    });
  }
};

void decode_arrive(Decoder& decoder) {
  decoder.destination(64);
  const Arrive arrive{take_place(decoder, true), take_semantics(decoder, "release"), decoder.accept("expect_tx")};
  if (arrive.expects_bytes || decoder.operands_left() > 0) {
    decoder.needs(90);
    decoder.source(32);
  } else {
    decoder.constant(1);
  }
  decoder.emit(Action::plain(arrive));
}

// The operands are the result, the address, and the parity or the state. A wait that would fail puts the warp to sleep
// instead, so that a spin costs one pass.
struct Wait {
  Place place;
  bool acquires;
  bool by_parity;

  bool is_over(const Mbarrier& barrier, int lane, U64 awaited) const {
    if (by_parity && awaited <= 1) return awaited != barrier.phase() % 2;
    if (!by_parity && barrier.phase() - awaited <= 1) return awaited != barrier.phase();
    lane_fault(lane, CUDA_ERROR_ILLEGAL_INSTRUCTION,
               "misused mbarrier at offset {}: the {} {} names neither its phase {} nor the one before",
               barrier.offset(), by_parity ? "parity" : "state", awaited, barrier.phase());
  }

  void operator()(Warp& warp, const Operand* operands, Mask lanes) const {
    Mask passed = 0;
    Mbarrier* obstacle = nullptr;
    place.for_each(warp, operands[1], lanes, [&](Mbarrier& barrier, Mask group) {
      for (const int lane : Members(group)) {
        passed |= is_over(barrier, lane, warp.registers().read_lane(operands[2], lane)) ? bit(lane) : 0;
      }
      if ((group & passed) != 0) barrier.pass(warp, group & passed, acquires);
      if ((group & ~passed) != 0) obstacle = &barrier;
    });
    if (obstacle != nullptr && !warp.has_timed_out()) return obstacle->wake_after_this_phase(warp);
    warp.registers().fill(operands[0], 0, lanes);
    warp.registers().fill(operands[0], 1, passed);
  }
};

void decode_wait(Decoder& decoder, bool may_suspend) {
  if (may_suspend) decoder.needs(90);
  decoder.destination(1);
  const Wait wait{take_place(decoder), take_semantics(decoder, "acquire"), decoder.accept("parity")};
  decoder.source(wait.by_parity ? 32 : 64);
  if (may_suspend && decoder.operands_left() > 0) decoder.source(32);
  decoder.emit(Action::plain(wait), Flow::kMaySleep);
}

void decode_mbarrier(Decoder& decoder) {
  const std::string_view operation = decoder.choose({"init", "inval", "arrive", "expect_tx", "test_wait", "try_wait"});
  if (operation == "init") return decode_init(decoder);
  if (operation == "inval") return decode_invalidate(decoder);
  if (operation == "arrive") return decode_arrive(decoder);
  if (operation == "expect_tx") return decode_expect(decoder);
  decode_wait(decoder, operation == "try_wait");
}

constexpr auto kOpcodes = std::to_array<Opcode>({{"mbarrier", decode_mbarrier}});

}  // namespace

// The arrival makes the thread's copies visible, and nothing else that it did. Without .noinc it is one more than the
// barrier expects, so the two cancel.
void decode_arrive_after_copies(Decoder& decoder) {
  decoder.expect("arrive");
  decoder.emit(Action::plain(
      [counts = decoder.accept("noinc"), place = take_place(decoder)](Warp& warp, const Operand* operands, Mask lanes) {
        place.for_each(warp, operands[0], lanes, [&](Mbarrier& barrier, Mask group) {
          signal_each(warp, barrier, group, false, [&](int lane) {
            warp.block().copies().finish_with(warp.thread(lane), barrier.phase_event());
            if (counts) barrier.arrive(lane, 1);
          });
        });
      }));
}

Opcodes mbarrier_opcodes() { return kOpcodes; }

}  // namespace kernelgen::sim
