#include "codegen/launch_block.h"

#include <algorithm>

#include "support/error.h"

namespace kernelgen {
namespace {

TensorMapSlot read_map(ByteReader& reader, const PackedArgument& argument, std::size_t tensor_count) {
  const auto map = reader.get<TensorMapSlot>();
  const auto overlaps = [&](std::size_t offset, std::size_t bytes) {
    return offset < map.offset + kTensorMapBytes && map.offset < offset + bytes;
  };
  const bool fits = map.offset % kTensorMapBytes == 0 && map.offset + kTensorMapBytes <= argument.bytes.size();
  const bool alone =
      std::ranges::none_of(argument.slots, [&](auto slot) { return overlaps(slot.offset, sizeof(std::uint64_t)); }) &&
      std::ranges::count(argument.maps, map.offset, &TensorMapSlot::offset) == 0;
  if (!fits || !alone || map.source >= tensor_count) fail(ErrorKind::kIo, "a stored tensor map is out of place");
  if (!map.shape.describable()) fail(ErrorKind::kIo, "a stored tensor map has a shape that the driver would refuse");
  return map;
}

PackedArgument read_argument(ByteReader& reader, std::size_t tensor_count) {
  PackedArgument argument{std::string(reader.get_string())};
  if (argument.bytes.size() > kMaxArgumentBytes) fail(ErrorKind::kIo, "a stored argument is too large");
  for (auto left = reader.get<std::uint32_t>(); left > 0; --left) {
    const auto slot = reader.get<AddressSlot>();
    const bool fits = slot.offset + sizeof(std::uint64_t) <= argument.bytes.size();
    const bool known = slot.source < tensor_count || slot.source == AddressSlot::kWorkspace ||
                       slot.source == AddressSlot::kFaultRecord;
    if (!fits || !known) fail(ErrorKind::kIo, "a stored address slot is out of range");
    argument.slots.push_back(slot);
  }
  if (std::ranges::count(argument.slots, AddressSlot::kFaultRecord, &AddressSlot::source) > 1) {
    fail(ErrorKind::kIo, "a stored argument has two fault records");
  }
  for (auto left = reader.get<std::uint32_t>(); left > 0; --left) {
    argument.maps.push_back(read_map(reader, argument, tensor_count));
  }
  return argument;
}

template <class Slot>
void write_slots(ByteWriter& writer, const std::vector<Slot>& slots) {
  writer.put(static_cast<std::uint32_t>(slots.size()));
  for (const Slot& slot : slots) writer.put(slot);
}

}  // namespace

void LaunchBlock::write(ByteWriter& writer) const {
  writer.put(workspace_bytes);
  writer.put(static_cast<std::uint32_t>(launches.size()));
  for (const KernelLaunch& launch : launches) {
    writer.put(launch.kernel);
    writer.put(launch.blocks);
    writer.put_string(launch.argument.bytes);
    write_slots(writer, launch.argument.slots);
    write_slots(writer, launch.argument.maps);
  }
}

LaunchBlock LaunchBlock::read(ByteReader& reader, std::size_t kernel_count, std::size_t tensor_count) {
  LaunchBlock block;
  block.workspace_bytes = reader.get<std::uint64_t>();
  for (auto left = reader.get<std::uint32_t>(); left > 0; --left) {
    const auto kernel = reader.get<std::uint32_t>();
    if (kernel >= kernel_count) fail(ErrorKind::kIo, "a stored launch names a kernel outside the set");
    const auto blocks = reader.get<std::uint32_t>();
    block.launches.push_back({kernel, blocks, read_argument(reader, tensor_count)});
  }
  return block;
}

}  // namespace kernelgen
