// atom and red. Lanes take their turns in order.

#include <algorithm>

#include "runtime/sim/isa/float_math.h"
#include "runtime/sim/isa/memory_operands.h"

namespace kernelgen::sim {
namespace {

template <class Function>
U64 on_floats(const Type& type, U64 a, U64 b, Function function) {
  U64 packed = 0;
  for (int index = 0; index < type.elements; ++index) {
    const double result =
        function(type.format->decode(type.element(a, index)), type.format->decode(type.element(b, index)));
    packed |= type.format->encode(result) << (index * type.element_bits());
  }
  return packed;
}

U64 add(const Type& type, U64 old, U64 value, U64 /*swap*/) {
  return type.is_float() ? on_floats(type, old, value, [](double a, double b) { return a + b; }) : old + value;
}

template <bool kMaximum>
U64 keep_extreme(const Type& type, U64 old, U64 value, U64 /*swap*/) {
  if (type.is_float())
    return on_floats(type, old, value, [](double a, double b) { return extreme<kMaximum>(a, b, false); });
  const bool less = type.is_signed() ? static_cast<S64>(old) < static_cast<S64>(value) : old < value;
  return less == kMaximum ? value : old;
}

struct Operation {
  std::string_view name;
  U64 (*apply)(const Type& type, U64 old, U64 value, U64 swap);
};

constexpr auto kOperations = std::to_array<Operation>({
    {"add", add},
    {"min", keep_extreme<false>},
    {"max", keep_extreme<true>},
    {"and", [](const Type&, U64 old, U64 value, U64) { return old & value; }},
    {"or", [](const Type&, U64 old, U64 value, U64) { return old | value; }},
    {"xor", [](const Type&, U64 old, U64 value, U64) { return old ^ value; }},
    {"inc", [](const Type&, U64 old, U64 limit, U64) { return old >= limit ? 0 : old + 1; }},
    {"dec", [](const Type&, U64 old, U64 limit, U64) { return old == 0 || old > limit ? limit : old - 1; }},
    {"exch", [](const Type&, U64, U64 value, U64) { return value; }},
    {"cas", [](const Type&, U64 old, U64 expected, U64 swap) { return old == expected ? swap : old; }},
});

// The operands are the address, the values, the value to swap in and, for `atom`, before them all, the destinations.
struct Atomic {
  Transfer transfer;
  const Operation* operation;

  void run(Warp& warp, const Operand* destinations, const Operand* sources, Mask lanes) const {
    const Type& type = *transfer.type;
    const Lanes<std::byte*> pointers =
        locate_for_update(warp, transfer.access(warp, Access::Effect::kUpdate, sources[0], lanes));
    const Lanes<U64> swaps = warp.registers().read_any(sources[1 + transfer.count]);
    for (int index = 0; index < transfer.count; ++index) {
      Lanes<U64> values = warp.registers().read_any(sources[1 + index]);
      for (const int lane : Members(lanes)) {
        std::byte* element = pointers[lane] + static_cast<std::ptrdiff_t>(index) * type.bytes();
        U64 old = 0;
        std::memcpy(&old, element, type.bytes());
        const U64 updated = operation->apply(type, type.extend(old), type.extend(values[lane]), swaps[lane]);
        std::memcpy(element, &updated, type.bytes());
        values[lane] = old;
      }
      if (destinations != nullptr) warp.registers().write_any(destinations[index], values, lanes);
    }
  }
};

Atomic take_atomic(Decoder& decoder) {
  const auto* operation =
      std::ranges::find_if(kOperations, [&](const Operation& each) { return decoder.accept(each.name); });
  if (operation == kOperations.end()) decoder.reject("the operation is missing or unknown");
  Transfer transfer = take_transfer(decoder);
  transfer.strong = true;
  decoder.accept("noftz");
  if (transfer.count > 1 || transfer.type->format == &kBfloat) decoder.needs(90);
  return {transfer, operation};
}

void take_sources(Decoder& decoder, Atomic& atomic) {
  Transfer& transfer = atomic.transfer;
  transfer.offset = decoder.address(transfer.space);
  decoder.open_group(transfer.count);
  for (int index = 0; index < transfer.count; ++index) decoder.source(transfer.type->bits);
  atomic.operation->name == "cas" ? decoder.source(transfer.type->bits) : decoder.constant(0);
  skip_cache_hints(decoder);
}

void decode_atom(Decoder& decoder) {
  Atomic atomic = take_atomic(decoder);
  decoder.open_group(atomic.transfer.count);
  for (int index = 0; index < atomic.transfer.count; ++index) decoder.destination(atomic.transfer.type->bits);
  take_sources(decoder, atomic);
  decoder.emit(Action::plain([atomic](Warp& warp, const Operand* operands, Mask lanes) {
    atomic.run(warp, operands, operands + atomic.transfer.count, lanes);
  }));
}

void decode_reduction(Decoder& decoder) {
  Atomic atomic = take_atomic(decoder);
  take_sources(decoder, atomic);
  decoder.emit(Action::plain(
      [atomic](Warp& warp, const Operand* operands, Mask lanes) { atomic.run(warp, nullptr, operands, lanes); }));
}

constexpr auto kOpcodes = std::to_array<Opcode>({{"atom", decode_atom}, {"red", decode_reduction}});

}  // namespace

Opcodes atomic_opcodes() { return kOpcodes; }

}  // namespace kernelgen::sim
