// The host library's side of a launch. It links against nothing from CUDA: the caller hands it the
// driver's entry points, so it also loads on a machine without a GPU.
#pragma once
#include <type_traits>
#include <vector>

#include "cutlass_ops/launch.hpp"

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

// Clears `zeroed` and launches.
template <class Launcher>
int launch(Target const& target, void const* packed, CUstream stream, CUdeviceptr zeroed, size_t zeroed_bytes) {
  Region region{reinterpret_cast<char*>(zeroed), zeroed_bytes};
  return in_context(target, [&] { return enqueue(target, slot_for<Launcher>(packed), packed, stream, region); });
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

// Reached only if the arguments carry no SM count, and they always do.
extern "C" cudaError_t cudaGetDevice(int*) { return cudaErrorNotSupported; }
extern "C" cudaError_t cudaDeviceGetAttribute(int*, cudaDeviceAttr, int) { return cudaErrorNotSupported; }

// GCC 13's <iostream> names this only to demand a libstdc++ as new as itself. We print nothing, and the
// process may already have an older one, as under conda.
namespace std {
__attribute__((visibility("hidden"))) void ios_base_library_init() {}
}  // namespace std
