// The host library's side of a launch. It links against nothing from CUDA: the caller hands it the
// driver's entry points, so it also loads on a machine without a GPU.
#pragma once
#include <cstring>
#include <new>
#include <type_traits>
#include <vector>

#include "cutlass_ops/prelude.hpp"

namespace cutlass_ops {

struct Driver {
  decltype(&cuCtxGetCurrent) current_context;
  decltype(&cuCtxPushCurrent) push_context;
  decltype(&cuCtxPopCurrent) pop_context;
  decltype(&cuMemsetD8Async) fill;
  decltype(&cuTensorMapEncodeTiled) encode_tiled;
  decltype(&cuLaunchKernelEx) launch;
  decltype(&cuTensorMapEncodeIm2col) encode_im2col;
};

// One kernel, loaded on one device.
struct Target {
  Driver const* driver;
  CUcontext context;
  CUfunction function;
  CUfunction clear;  // cutlass_ops_clear, if the cubin has it
};

// Every other status is a CUresult.
constexpr int kRefusedByKernel = -1;

// CUTLASS only prints a failed TMA encoding and carries on, so the result is kept here.
struct Encoding {
  Driver const* driver;
  CUresult result;
  unsigned box_rows[2];
};
static thread_local Encoding encoding;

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

// Params is a function of Arguments alone, and encoding its TMA descriptors takes microseconds. A model's
// calls come round again with the same addresses, so each thread keeps the latest few.
template <class Launcher> struct Prepared {
  typename Launcher::Arguments arguments;
  typename Launcher::Params params;
  bool is_valid = false;

  static Prepared& slot_for(void const* packed) {
    constexpr unsigned kSlotBits = 5;
    static thread_local std::vector<Prepared> slots(1 << kSlotBits);
    uint64_t hash = 0, word;
    for (size_t i = 0; i < sizeof(arguments); i += sizeof(word)) {
      std::memcpy(&word, static_cast<char const*>(packed) + i, sizeof(word));
      hash = (hash ^ word) * 0x9e3779b97f4a7c15;
    }
    return slots[hash >> (64 - kSlotBits)];
  }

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

struct Geometry {
  dim3 grid;
  unsigned threads, shared_bytes, cluster_m, cluster_n;
  bool starts_early;
};

inline CUresult start(Driver const& driver, CUfunction function, Geometry shape, void* params, CUstream stream) {
  CUlaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (shape.cluster_m * shape.cluster_n > 1) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attributes[count++].value.clusterDim = {shape.cluster_m, shape.cluster_n, 1};
  }
  if (shape.starts_early) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[count++].value.programmaticStreamSerializationAllowed = 1;
  }
  CUlaunchConfig config{shape.grid.x, shape.grid.y, shape.grid.z, shape.threads, 1, 1, shape.shared_bytes,
                        stream, attributes, count};
  return driver.launch(&config, function, &params, nullptr);
}

inline CUresult clear(Target const& target, Region region, bool by_kernel, CUstream stream) {
  if (region.bytes == 0) return CUDA_SUCCESS;
  // One warp, so that it finds room beside a running GEMM.
  if (by_kernel) return start(*target.driver, target.clear, {dim3(1), 32, 0, 1, 1, true}, &region, stream);
  return target.driver->fill(CUdeviceptr(region.data), 0, region.bytes, stream);
}

template <class Launcher>
int enqueue(Target const& target, void const* packed, CUstream stream, CUdeviceptr zeroed, size_t zeroed_bytes) {
  auto& prepared = Prepared<Launcher>::slot_for(packed);
  if (int status = prepared.prepare(packed, target.driver)) return status;
  auto& params = prepared.params;
  if (CUresult result = clear(target, {reinterpret_cast<char*>(zeroed), zeroed_bytes}, false, stream)) return result;
  if (CUresult result = clear(target, barriers_of<Launcher>(params, 0), target.clear != nullptr, stream)) return result;
  Geometry shape{Launcher::grid(params), Launcher::kThreads, Launcher::kSharedBytes,
              Launcher::kClusterM, Launcher::kClusterN, Launcher::kWaitsForPredecessor};
  return start(*target.driver, target.function, shape, &params, stream);
}

// Clears `zeroed` and launches, on the target's device, leaving the thread's context as it was.
template <class Launcher>
int launch(Target const& target, void const* packed, CUstream stream, CUdeviceptr zeroed, size_t zeroed_bytes) {
  CUcontext current = nullptr;
  if (CUresult result = target.driver->current_context(&current)) return result;
  bool const switched = current != target.context;
  if (switched) {
    if (CUresult result = target.driver->push_context(target.context)) return result;
  }
  int status = enqueue<Launcher>(target, packed, stream, zeroed, zeroed_bytes);
  if (switched) target.driver->pop_context(&current);
  return status;
}

// Whether the C++ type of a field is what ctypes holds there. Pointers are mirrored as void*.
template <class Actual, class Mirror>
constexpr bool mirrors() {
  using T = std::remove_cv_t<std::remove_reference_t<Actual>>;
  if constexpr (std::is_enum_v<T>) return std::is_same_v<std::underlying_type_t<T>, Mirror>;
  else if constexpr (std::is_pointer_v<T>) return std::is_same_v<Mirror, void*>;
  else return std::is_same_v<T, Mirror>;
}

}  // namespace cutlass_ops

// These speak of the struct that is called `Proved` where they stand.
#define CUTLASS_OPS_PROVE(member, offset, size)                                        \
  static_assert(CUTLASS_OPS_OFFSET(Proved, member) == offset,                          \
                "mirror mismatch: the offset of " #member " is not " #offset);         \
  static_assert(sizeof(std::declval<Proved>().member) == size,                         \
                "mirror mismatch: the size of " #member " is not " #size)

#define CUTLASS_OPS_PROVE_TYPED(member, offset, Type)                                                 \
  CUTLASS_OPS_PROVE(member, offset, sizeof(Type));                                                    \
  static_assert(cutlass_ops::mirrors<decltype(std::declval<Proved>().member), Type>(),                \
                "mirror mismatch: the type of " #member " is not " #Type)

#define CUTLASS_OPS_EXPORT extern "C" __attribute__((visibility("default")))

// The CUDA functions that CUTLASS's host code names. They stay private to this library.
extern "C" CUresult cuTensorMapEncodeTiled(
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

extern "C" CUresult cuTensorMapEncodeIm2col(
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

// Reached only if the arguments carry no SM count, and they always do.
extern "C" cudaError_t cudaGetDevice(int*) { return cudaErrorNotSupported; }
extern "C" cudaError_t cudaDeviceGetAttribute(int*, cudaDeviceAttr, int) { return cudaErrorNotSupported; }

// GCC 13's <iostream> names this only to demand a libstdc++ as new as itself. We print nothing, and the
// process may already have an older one, as under conda.
namespace std {
__attribute__((visibility("hidden"))) void ios_base_library_init() {}
}  // namespace std
