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
};

// One kernel, loaded on one device.
struct Target {
  Driver const* driver;
  CUcontext context;
  CUfunction function;
};

// Every other status is a CUresult.
constexpr int kRefusedByKernel = -1;

// CUTLASS only prints a failed TMA encoding and carries on, so the result is kept here.
struct Encoding {
  Driver const* driver;
  CUresult result;
};
static thread_local Encoding encoding;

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

template <class Launcher>
int enqueue(Target const& target, void const* packed, CUstream stream, CUdeviceptr zeroed, size_t zeroed_bytes) {
  auto& prepared = Prepared<Launcher>::slot_for(packed);
  if (int status = prepared.prepare(packed, target.driver)) return status;
  auto& params = prepared.params;
  if (zeroed_bytes != 0) {
    if (CUresult result = target.driver->fill(zeroed, 0, zeroed_bytes, stream)) return result;
  }

  CUlaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (Launcher::kClusterM * Launcher::kClusterN > 1) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attributes[count++].value.clusterDim = {Launcher::kClusterM, Launcher::kClusterN, 1};
  }
  if (Launcher::kWaitsForPredecessor) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[count++].value.programmaticStreamSerializationAllowed = 1;
  }
  dim3 grid = Launcher::grid(params);
  CUlaunchConfig config{grid.x, grid.y, grid.z, Launcher::kThreads, 1, 1, Launcher::kSharedBytes,
                        stream, attributes, count};
  void* pointers[] = {&params};
  return target.driver->launch(&config, target.function, pointers, nullptr);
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

#define CUTLASS_OPS_PROVE(member, offset, size)                                        \
  static_assert(CUTLASS_OPS_OFFSET(Launcher::Arguments, member) == offset,             \
                "mirror mismatch: the offset of " #member " is not " #offset);         \
  static_assert(sizeof(std::declval<Launcher::Arguments>().member) == size,            \
                "mirror mismatch: the size of " #member " is not " #size)

#define CUTLASS_OPS_PROVE_TYPED(member, offset, Type)                                                 \
  CUTLASS_OPS_PROVE(member, offset, sizeof(Type));                                                    \
  static_assert(cutlass_ops::mirrors<decltype(std::declval<Launcher::Arguments>().member), Type>(),   \
                "mirror mismatch: the type of " #member " is not " #Type)

#define CUTLASS_OPS_EXPORT extern "C" __attribute__((visibility("default")))

// The CUDA functions that CUTLASS's host code names. They stay private to this library.
extern "C" CUresult cuTensorMapEncodeTiled(
    CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address, cuuint64_t const* extents,
    cuuint64_t const* strides, cuuint32_t const* box, cuuint32_t const* steps, CUtensorMapInterleave interleave,
    CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  auto& encoding = cutlass_ops::encoding;
  CUresult result = encoding.driver->encode_tiled(map, type, rank, address, extents, strides, box, steps,
                                                  interleave, swizzle, promotion, fill);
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
