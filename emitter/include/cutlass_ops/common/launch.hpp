// From a kernel's Arguments to its launch, in a host library and in exported code alike.
#pragma once
#include <cstring>
#include <new>

#include "cutlass_ops/common/prelude.hpp"

#include "cutlass_ops/common/driver.hpp"

namespace cutlass_ops {

// CUTLASS only prints a failed TMA encoding and carries on, so the result is kept here.
struct Encoding {
  Driver const* driver;
  CUresult result;
};
inline thread_local Encoding encoding;

// A kernel whose blocks wait for each other names the barriers that must be zero when it starts.
template <class Launcher>
auto barriers_of(typename Launcher::Params const& params, int) -> decltype(Launcher::barriers(params)) {
  return Launcher::barriers(params);
}
template <class Launcher> Region barriers_of(typename Launcher::Params const&, long) { return {}; }

template <class Launcher> struct Prepared {
  typename Launcher::Arguments arguments;
  typename Launcher::Params params;
  bool is_valid = false;

  int prepare(void const* packed, Driver const* driver) {
    if (is_valid && std::memcmp(&arguments, packed, sizeof(arguments)) == 0) return CUDA_SUCCESS;
    is_valid = false;
    std::memcpy(static_cast<void*>(&arguments), packed, sizeof(arguments));
    if (!Launcher::accepts(arguments)) return kRefusedByKernel;
    encoding = {driver, CUDA_SUCCESS};
    new (&params) typename Launcher::Params(Launcher::params(arguments));
    is_valid = encoding.result == CUDA_SUCCESS;
    return encoding.result;
  }
};

template <class Launcher>
int enqueue(Target const& target, Prepared<Launcher>& prepared, void const* packed, CUstream stream) {
  if (int status = prepared.prepare(packed, target.driver)) return status;
  auto& params = prepared.params;
  if (Region barriers = barriers_of<Launcher>(params, 0); barriers.bytes != 0) {
    if (CUresult result = target.driver->fill(CUdeviceptr(barriers.data), 0, barriers.bytes, stream)) return result;
  }
  Geometry shape{Launcher::grid(params), Launcher::kThreads, Launcher::kSharedBytes, Launcher::kClusterM, Launcher::kClusterN, false};
  return start(*target.driver, target.function, shape, &params, stream);
}

}  // namespace cutlass_ops

// The CUDA function that CUTLASS's host code names. It stays private to this library.
extern "C" inline CUresult cuTensorMapEncodeTiled(
    CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address, cuuint64_t const* extents,
    cuuint64_t const* strides, cuuint32_t const* box, cuuint32_t const* steps, CUtensorMapInterleave interleave,
    CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  auto& encoding = cutlass_ops::encoding;
  CUresult result = encoding.driver->encode_tiled(map, type, rank, address, extents, strides, box, steps,
                                                  interleave, swizzle, promotion, fill);
  if (result != CUDA_SUCCESS) encoding.result = result;
  return CUDA_SUCCESS;
}
