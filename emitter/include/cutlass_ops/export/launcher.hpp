// An export's kernel whose Params CUTLASS derives from its Arguments.
#pragma once
#include "cutlass_ops/export/kernel.hpp"
#include "cutlass_ops/common/launch.hpp"

#include "cutlass/version.h"

static_assert(CUTLASS_MAJOR == 4 && CUTLASS_MINOR == 2, "the argument structs are those of CUTLASS 4.2");

namespace cutlass_ops::exported {

template <class Launcher> Kernel kernel_of(void (*function)(typename Launcher::Params)) {
  auto enqueue = [](Target const& target, void* arguments, unsigned, unsigned, CUstream stream) {
    Prepared<Launcher> prepared;
    return cutlass_ops::enqueue(target, prepared, arguments, stream);
  };
  return {reinterpret_cast<void const*>(function), Launcher::kSharedBytes, sizeof(typename Launcher::Arguments), enqueue};
}

}  // namespace cutlass_ops::exported
