#include "codegen/launch_block.h"

#include "support/error.h"

namespace kernelgen {
namespace {

PackedArgument read_argument(ByteReader& reader, std::size_t tensor_count) {
  PackedArgument argument{std::string(reader.get_string())};
  if (argument.bytes.size() > kMaxArgumentBytes) fail(ErrorKind::kIo, "a stored argument is too large");
  for (auto left = reader.get<std::uint32_t>(); left > 0; --left) {
    const auto slot = reader.get<AddressSlot>();
    const bool fits = slot.offset + sizeof(std::uint64_t) <= argument.bytes.size();
    const bool known = slot.source < tensor_count || slot.source == AddressSlot::kWorkspace;
    if (!fits || !known) fail(ErrorKind::kIo, "a stored address slot is out of range");
    argument.slots.push_back(slot);
  }
  return argument;
}

}  // namespace

void LaunchBlock::write(ByteWriter& writer) const {
  writer.put(workspace_bytes);
  writer.put(static_cast<std::uint32_t>(launches.size()));
  for (const KernelLaunch& launch : launches) {
    writer.put(launch.kernel);
    writer.put(launch.blocks);
    writer.put_string(launch.argument.bytes);
    writer.put(static_cast<std::uint32_t>(launch.argument.slots.size()));
    for (const AddressSlot slot : launch.argument.slots) writer.put(slot);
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
