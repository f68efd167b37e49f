// The host library's side of a launch. It links against nothing from CUDA: the caller hands it the
// driver's entry points, so it also loads on a machine without a GPU.
#pragma once
#include <vector>

#include "cutlass_ops/common/launch.hpp"

namespace cutlass_ops {

// Params is a function of Arguments alone, and encoding its TMA descriptors takes microseconds. A model's
// calls come round again with the same addresses, so each thread keeps the latest few.
template <class Launcher> Prepared<Launcher>& slot_for(void const* packed) {
  constexpr unsigned kSlotBits = 5;
  static thread_local std::vector<Prepared<Launcher>> slots(1 << kSlotBits);
  uint64_t hash = 0, word;
  for (size_t i = 0; i < sizeof(typename Launcher::Arguments); i += sizeof(word)) {
    std::memcpy(&word, static_cast<char const*>(packed) + i, sizeof(word));
    hash = (hash ^ word) * 0x9e3779b97f4a7c15;
  }
  return slots[hash >> (64 - kSlotBits)];
}

template <class Launcher> int launch(Target const& target, void const* packed, CUstream stream) {
  return in_context(target, [&] { return enqueue(target, slot_for<Launcher>(packed), packed, stream); });
}

}  // namespace cutlass_ops

#define CUTLASS_OPS_EXPORT extern "C" __attribute__((visibility("default")))

// Reached only if the arguments carry no SM count, and they always do.
extern "C" cudaError_t cudaGetDevice(int*) { return cudaErrorNotSupported; }
extern "C" cudaError_t cudaDeviceGetAttribute(int*, cudaDeviceAttr, int) { return cudaErrorNotSupported; }

// GCC 13's <iostream> names this only to demand a libstdc++ as new as itself. We print nothing, and the
// process may already have an older one, as under conda.
namespace std {
__attribute__((visibility("hidden"))) void ios_base_library_init() {}
}  // namespace std
