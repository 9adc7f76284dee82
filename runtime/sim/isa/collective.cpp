// Instructions that exchange registers within a warp. Their last operand is the mask of the lanes that take part.
// They do not order memory; only bar.warp.sync does.

#include <algorithm>

#include "runtime/sim/fault.h"
#include "runtime/sim/isa/decoder.h"
#include "runtime/sim/machine/warp.h"

namespace kernelgen::sim {
namespace {

template <class Body>
void emit_for_members(Decoder& decoder, const Body& body) {
  decoder.expect("sync");
  decoder.source(32);
  decoder.emit(Action::vectorized(body), Flow::kMemberLanes);
}

// Takes d or d|p, and returns how many operands that is.
int take_result_and_flag(Decoder& decoder) {
  const bool has_flag = decoder.open_group() > 1;
  decoder.destination(32);
  if (has_flag) decoder.destination(1);
  return has_flag ? 2 : 1;
}

struct Shuffle {
  enum class Mode : U8 { kUp, kDown, kButterfly, kIndex };
  Mode mode;
  int results;

  // -1 if the source is out of range.
  int source_lane(int lane, U32 b, U32 c) const {
    const auto step = static_cast<int>(b & 31);
    const auto segment = static_cast<int>(c >> 8 & 31);
    const int limit = (lane & segment) | (static_cast<int>(c & 31) & ~segment);
    if (mode == Mode::kUp) return lane - step >= limit ? lane - step : -1;
    int source = (lane & segment) | (step & ~segment);
    if (mode != Mode::kIndex) source = mode == Mode::kDown ? lane + step : lane ^ step;
    return source <= limit ? source : -1;
  }

  void operator()(Warp& warp, const Operand* operands, Mask lanes) const {
    RegisterFile& registers = warp.registers();
    const Operand* sources = operands + results;
    Lanes<U32> values;
    Lanes<U32> in_range;
    Mask strays = 0;
    for (int lane = 0; lane < kWarpSize; ++lane) {
      const int wanted = source_lane(lane, registers.row(sources[1])[lane], registers.row(sources[2])[lane]);
      const int source = wanted < 0 ? lane : wanted;
      strays |= has(registers.row(sources[3])[lane], source) ? 0 : kLaneBits[lane];
      // A member that has exited has no value to give.
      values[lane] = has(lanes, source) ? registers.row(sources[0])[source] : static_cast<U32>(kPoison);
      in_range[lane] = wanted < 0 ? 0 : 1;
    }
    if ((strays & lanes) != 0) {
      const int lane = first_of(strays & lanes);
      lane_fault(lane, CUDA_ERROR_ILLEGAL_INSTRUCTION,
                 "shuffle from outside the mask: lane {} reads lane {}, which is not in {:#010x}", lane,
                 source_lane(lane, registers.row(sources[1])[lane], registers.row(sources[2])[lane]),
                 registers.row(sources[3])[lane]);
    }
    registers.write(operands[0], values, lanes);
    if (results == 2) registers.write(operands[1], in_range, lanes);
  }
};

void decode_shuffle(Decoder& decoder) {
  const Decoder::Names modes = {"up", "down", "bfly", "idx"};
  const auto mode = static_cast<Shuffle::Mode>(std::ranges::find(modes, decoder.choose(modes)) - modes.begin());
  decoder.type({"b32"});
  const int results = take_result_and_flag(decoder);
  for (int source = 0; source < 3; ++source) decoder.source(32);
  emit_for_members(decoder, Shuffle{mode, results});
}

void decode_vote(Decoder& decoder) {
  const std::string_view mode = decoder.choose({"all", "any", "uni", "ballot"});
  decoder.destination(decoder.type({mode == "ballot" ? "b32" : "pred"}).bits);
  decoder.condition();
  emit_for_members(decoder, [is_ballot = mode == "ballot", if_all = mode != "ballot", if_none = mode == "uni",
                             if_some = mode == "any"](Warp& warp, const Operand* operands, Mask lanes) {
    const Mask truth = warp.registers().truth(operands[1]);
    Lanes<U32> results = warp.registers().row(operands[2]);
    for (U32& result : results) {
      const Mask voters = result & lanes;
      const Mask votes = truth & voters;
      const bool holds = votes == voters ? if_all : (votes == 0 ? if_none : if_some);
      result = is_ballot ? votes : U32{holds};
    }
    warp.registers().write(operands[0], results, lanes);
  });
}

void decode_match(Decoder& decoder) {
  const bool all = decoder.choose({"any", "all"}) == "all";
  const int results = take_result_and_flag(decoder);
  decoder.source(decoder.type({"b32", "b64"}).bits);
  emit_for_members(decoder, [all, results](Warp& warp, const Operand* operands, Mask lanes) {
    const Lanes<U64> values = warp.registers().read_any(operands[results]);
    Lanes<U32> matches{};
    Lanes<U32> unanimous{};
    for (const int lane : Members(lanes)) {
      const Mask members = warp.registers().row(operands[results + 1])[lane] & lanes;
      for (const int other : Members(members)) matches[lane] |= values[other] == values[lane] ? bit(other) : 0;
      unanimous[lane] = matches[lane] == members ? 1 : 0;
      if (all) matches[lane] *= unanimous[lane];
    }
    warp.registers().write(operands[0], matches, lanes);
    if (results == 2) warp.registers().write(operands[1], unanimous, lanes);
  });
}

using Combine = U32 (*)(U32, U32);

Combine take_combination(Decoder& decoder) {
  const bool is_signed = decoder.type({"u32", "s32", "b32"}).is_signed();
  const std::string_view name = decoder.choose({"add", "min", "max", "and", "or", "xor"});
  if (name == "add") return [](U32 a, U32 b) { return a + b; };
  if (name == "and") return [](U32 a, U32 b) { return a & b; };
  if (name == "or") return [](U32 a, U32 b) { return a | b; };
  if (name == "xor") return [](U32 a, U32 b) { return a ^ b; };
  if (name == "min" && is_signed) return [](U32 a, U32 b) { return static_cast<S32>(a) < static_cast<S32>(b) ? a : b; };
  if (name == "min") return [](U32 a, U32 b) { return std::min(a, b); };
  if (is_signed) return [](U32 a, U32 b) { return static_cast<S32>(a) < static_cast<S32>(b) ? b : a; };
  return [](U32 a, U32 b) { return std::max(a, b); };
}

void decode_reduce(Decoder& decoder) {
  decoder.destination(32);
  decoder.source(32);
  emit_for_members(decoder, [combine = take_combination(decoder)](Warp& warp, const Operand* operands, Mask lanes) {
    RegisterFile& registers = warp.registers();
    for (Mask rest = lanes; rest != 0;) {
      const int leader = first_of(rest);
      const Mask members = registers.row(operands[2])[leader] & rest;
      U32 result = registers.row(operands[1])[leader];
      for (const int lane : Members(members & ~bit(leader))) result = combine(result, registers.row(operands[1])[lane]);
      registers.fill(operands[0], result, members);
      rest &= ~members;
    }
  });
}

// The ISA leaves the choice open; this takes the lowest lane.
void decode_elect(Decoder& decoder) {
  decoder.needs(90);
  if (take_result_and_flag(decoder) != 2) decoder.reject("expected the destination d|p");
  emit_for_members(decoder, [](Warp& warp, const Operand* operands, Mask lanes) {
    Lanes<U32> leaders = warp.registers().row(operands[2]);
    Lanes<U32> elected;
    for (int lane = 0; lane < kWarpSize; ++lane) {
      leaders[lane] = first_of(leaders[lane] & lanes);
      elected[lane] = leaders[lane] == static_cast<U32>(lane) ? 1 : 0;
    }
    warp.registers().write(operands[0], leaders, lanes);
    warp.registers().write(operands[1], elected, lanes);
  });
}

void decode_active_mask(Decoder& decoder) {
  decoder.destination(decoder.type({"b32"}).bits);
  decoder.emit(Action::plain(
      [](Warp& warp, const Operand* operands, Mask lanes) { warp.registers().fill(operands[0], lanes, lanes); }));
}

constexpr auto kOpcodes = std::to_array<Opcode>({
    {"shfl", decode_shuffle},
    {"vote", decode_vote},
    {"match", decode_match},
    {"redux", decode_reduce},
    {"elect", decode_elect},
    {"activemask", decode_active_mask},
});

}  // namespace

Opcodes collective_opcodes() { return kOpcodes; }

}  // namespace kernelgen::sim
