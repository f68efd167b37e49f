// From a kernel's Arguments to its launch, in a host library and in exported code alike.
#pragma once
#include <cstring>
#include <new>

#include "cutlass_ops/prelude.hpp"

#include "cutlass_ops/driver.hpp"

namespace cutlass_ops {

// CUTLASS only prints a failed TMA encoding and carries on, so the result is kept here.
struct Encoding {
  Driver const* driver;
  CUresult result;
  unsigned box_rows[2];
};
inline thread_local Encoding encoding;

inline void shorten_next_boxes(unsigned first, unsigned second) {
  encoding.box_rows[0] = first;
  encoding.box_rows[1] = second;
}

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

inline CUresult clear(Target const& target, Region region, bool by_kernel, CUstream stream) {
  if (region.bytes == 0) return CUDA_SUCCESS;
  // One warp, so that it finds room beside a running GEMM.
  if (by_kernel) return start(*target.driver, target.clear, {dim3(1), 32, 0, 1, 1, true}, &region, stream);
  return target.driver->fill(CUdeviceptr(region.data), 0, region.bytes, stream);
}

template <class Launcher>
int enqueue(Target const& target, Prepared<Launcher>& prepared, void const* packed, CUstream stream, Region zeroed) {
  if (int status = prepared.prepare(packed, target.driver)) return status;
  auto& params = prepared.params;
  if (CUresult result = clear(target, zeroed, false, stream)) return result;
  if (CUresult result = clear(target, barriers_of<Launcher>(params, 0), target.clear != nullptr, stream)) return result;
  Geometry shape{Launcher::grid(params), Launcher::kThreads, Launcher::kSharedBytes,
                 Launcher::kClusterM, Launcher::kClusterN, Launcher::kWaitsForPredecessor};
  return start(*target.driver, target.function, shape, &params, stream);
}

}  // namespace cutlass_ops

// The CUDA functions that CUTLASS's host code names. They stay private to this library.
extern "C" inline CUresult cuTensorMapEncodeTiled(
    CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address, cuuint64_t const* extents,
    cuuint64_t const* strides, cuuint32_t const* box, cuuint32_t const* steps, CUtensorMapInterleave interleave,
    CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  auto& encoding = cutlass_ops::encoding;
  cuuint32_t fitted[5] = {};
  std::memcpy(fitted, box, rank * sizeof(*box));
  if (encoding.box_rows[0] != 0) fitted[1] = encoding.box_rows[0];
  cutlass_ops::shorten_next_boxes(encoding.box_rows[1], 0);
  CUresult result = encoding.driver->encode_tiled(map, type, rank, address, extents, strides, fitted, steps,
                                                  interleave, swizzle, promotion, fill);
  if (result != CUDA_SUCCESS) encoding.result = result;
  return CUDA_SUCCESS;
}

extern "C" inline CUresult cuTensorMapEncodeIm2col(
    CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address, cuuint64_t const* extents,
    cuuint64_t const* strides, int const* lower, int const* upper, cuuint32_t channels, cuuint32_t pixels,
    cuuint32_t const* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
    CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  auto& encoding = cutlass_ops::encoding;
  CUresult result = encoding.driver->encode_im2col(map, type, rank, address, extents, strides, lower, upper, channels,
                                                   pixels, steps, interleave, swizzle, promotion, fill);
  if (result != CUDA_SUCCESS) encoding.result = result;
  return CUDA_SUCCESS;
}
