// What the driver needs to encode a TMA descriptor, apart from the address that each run supplies.
#pragma once
#include <algorithm>
#include <cstring>
#include <vector>

#include "cutlass_ops/common/driver.hpp"

namespace cutlass_ops::exported {

struct Encoding {
  int element, swizzle;  // CUtensorMapDataType and CUtensorMapSwizzle
  std::vector<cuuint64_t> extents, strides;
  std::vector<cuuint32_t> box, steps;
  std::vector<int> lower, upper;  // Only im2col has these corners, and its box is the channels and the pixels.

  // The map of an empty matrix or box is never used, and stays zeros.
  CUresult encode(Driver const& driver, void* address, char* target) const {
    if (address == nullptr || std::count(extents.begin(), extents.end(), 0) || std::count(box.begin(), box.end(), 0)) return CUDA_SUCCESS;
    CUtensorMap map{};
    auto call = [&](auto function, auto... middle) {
      return function(&map, CUtensorMapDataType(element), extents.size(), address, extents.data(), strides.data(), middle..., steps.data(),
                      CU_TENSOR_MAP_INTERLEAVE_NONE, CUtensorMapSwizzle(swizzle), CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    };
    CUresult result = lower.empty() ? call(driver.encode_tiled, box.data()) : call(driver.encode_im2col, lower.data(), upper.data(), box[0], box[1]);
    std::memcpy(target, &map, sizeof(map));
    return result;
  }
};

}  // namespace cutlass_ops::exported
