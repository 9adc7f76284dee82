// Tensor maps, held to the limits that cuda.h documents.

#include "runtime/sim/driver/devices.h"
#include "runtime/sim/driver/entry_points.h"
#include "runtime/sim/machine/tensor_map.h"

namespace kernelgen::sim {
namespace {

static_assert(sizeof(TensorMap) <= sizeof(CUtensorMap));

struct ElementType {
  U32 bytes;
  bool is_float;
};

// In the order of CUtensorMapDataType, up to the types that a copy rounds or unpacks.
constexpr auto kElementTypes = std::to_array<ElementType>({{1, false},
                                                           {2, false},
                                                           {4, false},
                                                           {4, false},
                                                           {8, false},
                                                           {8, false},
                                                           {2, true},
                                                           {4, true},
                                                           {8, true},
                                                           {2, true}});

U64 within(std::string_view what, U64 value, U64 lowest, U64 highest) {
  if (value < lowest || value > highest) {
    fault(CUDA_ERROR_INVALID_VALUE, "tensor map: {} is {}, but must be from {} to {}", what, value, lowest, highest);
  }
  return value;
}

U64 multiple_of(std::string_view what, U64 value, U64 step) {
  if (value % step != 0) {
    fault(CUDA_ERROR_INVALID_VALUE, "tensor map: {} is {}, but must be a multiple of {}", what, value, step);
  }
  return value;
}

void check_device_and_place(const CUtensorMap* place) {
  const Target& target = current_device().target;
  if (target.capability < 90) fault(CUDA_ERROR_NOT_SUPPORTED, "tensor maps need sm_90, but this is {}", target.name);
  multiple_of("its own address", device_address(place), 64);
  required(reinterpret_cast<const std::byte*>(place));
}

void set_tensor(TensorMap& map, const cuuint64_t* sizes, const cuuint64_t* strides) {
  for (U32 axis = 0; axis < map.rank; ++axis) {
    map.sizes[axis] = within(formatted("size {}", axis), (&required(sizes))[axis], 1, U64{1} << 32);
    if (axis == 0) continue;
    const std::string stride = formatted("the stride of dimension {}", axis);
    map.strides[axis] = multiple_of(stride, within(stride, (&required(strides))[axis - 1], 0, low_bits(40)), 16);
  }
}

void set_box(TensorMap& map, const cuuint32_t* box, const cuuint32_t* steps) {
  for (U32 axis = 0; axis < map.rank; ++axis) {
    const U64 side = within(formatted("box side {}", axis), (&required(box))[axis], 1, 256);
    const U64 step = within(formatted("element stride {}", axis), (&required(steps))[axis], 1, 8);
    map.steps[axis] = axis == 0 ? 1 : static_cast<U8>(step);
    map.box[axis] = static_cast<U16>(round_up(side, map.steps[axis]) / map.steps[axis]);
  }
  multiple_of("the box's inner side in bytes", map.box_row_bytes(), 16);
  if (map.swizzle_bytes > 16)
    within("the swizzled box's inner side in bytes", map.box_row_bytes(), 16, map.swizzle_bytes);
}

void encode_tiled(CUtensorMap* place, CUtensorMapDataType type, cuuint32_t rank, void* address, const cuuint64_t* sizes,
                  const cuuint64_t* strides, const cuuint32_t* box, const cuuint32_t* steps,
                  CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
                  CUtensorMapFloatOOBfill fill) {
  check_device_and_place(place);
  if (interleave != CU_TENSOR_MAP_INTERLEAVE_NONE) fault(CUDA_ERROR_NOT_SUPPORTED, "interleaving is not simulated");
  const ElementType element = kElementTypes[within("the data type", type, 0, kElementTypes.size() - 1)];
  within("the L2 promotion", promotion, 0, CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
  TensorMap map{.address = multiple_of("the tensor's address", device_address(address), 16),
                .strides = {element.bytes},
                .rank = static_cast<U8>(within("the rank", rank, 1, TensorMap::kMaxRank)),
                .swizzle_bytes = static_cast<U8>(16 << within("the swizzle", swizzle, 0, CU_TENSOR_MAP_SWIZZLE_128B)),
                .fills_with_nan = within("the fill mode for this type", fill, 0, element.is_float ? 1 : 0) == 1};
  set_tensor(map, sizes, strides);
  set_box(map, box, steps);
  std::memset(static_cast<void*>(place), 0, sizeof *place);
  std::memcpy(static_cast<void*>(place), &map, sizeof map);
}

void replace_address(CUtensorMap* place, void* address) {
  check_device_and_place(place);
  TensorMap& map = *reinterpret_cast<TensorMap*>(place);
  if (map.signature != TensorMap::kSignature) fault(CUDA_ERROR_INVALID_VALUE, "the tensor map was never encoded");
  map.address = multiple_of("the tensor's address", device_address(address), 16);
}

}  // namespace

void add_tensor_map_functions(Driver& driver) {
  driver.tensor_map_encode_tiled = entry_point<encode_tiled>;
  driver.tensor_map_replace_address = entry_point<replace_address>;
}

}  // namespace kernelgen::sim
