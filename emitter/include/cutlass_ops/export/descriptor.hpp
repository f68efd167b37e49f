// The life of an export's descriptor: planning and loading when it is made, and then only checks and launches.
#pragma once
#include <algorithm>
#include <cstdio>
#include <memory>

#include <cuda_runtime_api.h>

#include "cutlass_ops/export/plan.hpp"

namespace cutlass_ops::exported {

inline thread_local char last_error[512];

template <class... Values> Status fail(Status status, char const* format, Values... values) {
  std::snprintf(last_error, sizeof(last_error), format, values...);
  return status;
}

inline char const* status_string(int status) {
  static char const* const texts[] = {
      "success", "a null pointer was passed", "the shapes do not fit this kernel", "the strides do not fit this kernel",
      "a pointer is misaligned", "an output shares memory with another operand", "the host is out of memory",
      "there is no GPU that can run this kernel", "CUDA reported a failure", "a number does not fit this kernel"};
  return status >= kSuccess && status <= kUnsupportedNumber ? texts[status] : "unknown status";
}

using Planner = void (*)(Plan&);

struct Descriptor {
  Plan plan;
  std::vector<std::pair<int, int>> in_place;  // each output and input that may be one tensor
  Driver driver;
  Target context;

  size_t workspace_bytes() const { return plan.zeroed_bytes + plan.scratch_bytes; }
};

inline void check_sizes(Tensor const& tensor) {
  constexpr Size kMax = Size(1) << 48;  // more than a GPU can address
  Size count = 1;
  for (Size extent : tensor.shape) {
    count *= max(extent, 1);
    if (extent < 0 || count > kMax) throw Refusal{kUnsupportedShape, " has a negative or an enormous extent", tensor.name};
  }
  for (size_t axis = 0; axis < tensor.shape.size(); ++axis) {
    if (tensor.shape[axis] > 1 && magnitude(tensor.strides[axis]) * tensor.shape[axis] > kMax) {
      throw Refusal{kUnsupportedStrides, " has an enormous stride", tensor.name};
    }
  }
}

// The first planner that takes the call. Each is tried with the strides as given, and then tidied.
inline Plan planned(Plan const& given, std::initializer_list<Planner> planners) {
  for (Tensor const& tensor : given.tensors) check_sizes(tensor);
  Refusal refusal{};
  for (Planner planner : planners) {
    for (bool tidies : {false, true}) {
      Plan plan = given;
      for (Tensor& tensor : plan.tensors) {
        if (tidies || tensor.zeros >= 0) tensor.tidy();
      }
      try {
        planner(plan);
      } catch (Refusal const& latest) {
        refusal = latest;
        continue;
      }
      for (Tensor& tensor : plan.tensors) {
        if (tensor.zeros < 0 || tensor.is_empty()) continue;
        tensor.zeros = plan.zeroed_bytes;
        plan.zeroed_bytes += ceil_div(tensor.range().high, 256) * 256;
      }
      return plan;
    }
  }
  throw refusal;
}

inline void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  cudaGetLastError();
  bool is_absent = error == cudaErrorNoDevice || error == cudaErrorInsufficientDriver ||
                   error == cudaErrorNoKernelImageForDevice || error == cudaErrorInvalidDeviceFunction;
  throw Refusal{is_absent ? kNoDevice : kCudaError, cudaGetErrorString(error)};
}

// A driver refuses a later version than its own, and may be older than the toolkit that builds this.
constexpr int kEntryPointVersion = 13000;

template <class Function> void look_up(Function& function, char const* name) {
  check(cudaGetDriverEntryPointByVersion(name, reinterpret_cast<void**>(&function), kEntryPointVersion, cudaEnableLegacyStream));
  require(function != nullptr, kNoDevice, "the driver does not support CUDA 13");
}

// Now, because loading a kernel at its first launch may wait for the device.
inline void load(Descriptor& descriptor) {
  Driver& driver = descriptor.driver;
  look_up(driver.current_context, "cuCtxGetCurrent");
  look_up(driver.push_context, "cuCtxPushCurrent");
  look_up(driver.pop_context, "cuCtxPopCurrent");
  look_up(driver.fill, "cuMemsetD8Async");
  look_up(driver.encode_tiled, "cuTensorMapEncodeTiled");
  look_up(driver.launch, "cuLaunchKernelEx");
  look_up(driver.encode_im2col, "cuTensorMapEncodeIm2col");
  Target& context = descriptor.context = {&driver};
  driver.current_context(&context.context);
  if (context.context == nullptr) {
    check(cudaSetDevice(descriptor.plan.device));
    driver.current_context(&context.context);
  }
  for (Step& step : descriptor.plan.steps) {
    Kernel const& kernel = *step.kernel;
    step.target = context;
    check(cudaFuncSetAttribute(kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize, kernel.shared_bytes));
    check(cudaGetFuncBySymbol(&step.target.function, kernel.function));
  }
}

// `describe` fills in the tensors and the pairs, and returns the plan.
template <class Result, class Describe> Status create(Result** result, void const* shapes, Describe describe) noexcept {
  if (result != nullptr) *result = nullptr;
  if (result == nullptr || shapes == nullptr) return fail(kNullArgument, "%s", "create needs a descriptor and shapes");
  try {
    auto descriptor = std::make_unique<Result>();
    // Faults of the shapes come first, so that they also show on a machine without a GPU.
    int device = 0, sm_count = 100;
    cudaError_t error = cudaGetDevice(&device);
    if (error == cudaSuccess) error = cudaDeviceGetAttribute(&sm_count, cudaDevAttrMultiProcessorCount, device);
    descriptor->plan.sm_count = sm_count, descriptor->plan.device = device;
    descriptor->plan = describe(*descriptor);
    check(error);
    load(*descriptor);
    *result = descriptor.release();
    return kSuccess;
  } catch (Refusal const& refusal) {
    return fail(refusal.status, "%s%s", refusal.operand, refusal.reason);
  } catch (...) {
    return fail(kOutOfMemory, "%s", status_string(kOutOfMemory));
  }
}

// Whether they may share a byte, if `other` lies `distance` bytes further on. Blocks of columns in one matrix do not.
inline bool may_meet(Tensor const& tensor, Tensor const& other, Size distance) {
  auto own = tensor.range(), others = other.range();
  if (distance + others.low >= own.high || distance + others.high <= own.low) return false;
  for (Size stride : tensor.strides) {
    Size period = magnitude(stride) * tensor.element_bytes;
    if (period == 0) continue;
    own = tensor.range(period), others = other.range(period);
    Size start = mod(distance + others.low - own.low, period);
    if (start >= own.high - own.low && start + others.high - others.low <= period) return false;
  }
  return true;
}

inline Status check_addresses(Descriptor const& descriptor, void const* const* addresses, bool const* unread) {
  auto is_touched = [&](Tensor const& tensor) { return !tensor.is_empty() && tensor.zeros < 0 && !unread[tensor.slot]; };
  for (Tensor const& tensor : descriptor.plan.tensors) {
    if (!is_touched(tensor)) continue;
    auto address = reinterpret_cast<uintptr_t>(addresses[tensor.slot]);
    if (address == 0) return fail(kNullArgument, "%s is null", tensor.name);
    if (address % tensor.alignment) return fail(kMisaligned, "%s must be aligned to %d bytes", tensor.name, tensor.alignment);
    if (!tensor.is_output) continue;
    for (Tensor const& other : descriptor.plan.tensors) {
      Size distance = Size(reinterpret_cast<uintptr_t>(addresses[other.slot])) - address;
      if (other.slot == tensor.slot || !is_touched(other) || !may_meet(tensor, other, distance)) continue;
      auto const& pairs = descriptor.in_place;
      bool is_in_place = distance == 0 && std::count(pairs.begin(), pairs.end(), std::pair(tensor.slot, other.slot)) &&
                         tensor.shape == other.shape;
      for (size_t axis = 0; is_in_place && axis < tensor.shape.size(); ++axis) {
        is_in_place = tensor.shape[axis] == 1 || tensor.strides[axis] == other.strides[axis];
      }
      if (!is_in_place) return fail(kOverlap, "%s shares memory with %s", tensor.name, other.name);
    }
  }
  return kSuccess;
}

inline Status run(Descriptor const& descriptor, void const* const* addresses, long double const* numbers,
                  bool const* unread, void* workspace, void* stream_handle) noexcept {
  Plan const& plan = descriptor.plan;
  auto const zeroed = reinterpret_cast<uintptr_t>(workspace);
  if (descriptor.workspace_bytes() != 0) {
    if (workspace == nullptr) return fail(kNullArgument, "a workspace of %zu bytes is needed", descriptor.workspace_bytes());
    if (zeroed % 256) return fail(kMisaligned, "the workspace must be aligned to %d bytes", 256);
  }
  if (Status status = check_addresses(descriptor, addresses, unread)) return status;
  for (auto const& [condition, reason] : plan.conditions) {
    if (Number holds = condition(numbers); !holds.is_valid || holds.value == 0) return fail(kUnsupportedNumber, "%s", reason);
  }
  for (Step const& step : plan.steps) {
    for (Step::Hole const& hole : step.holes) {
      if (hole.working && !hole.working(numbers).is_valid) {
        return fail(kUnsupportedNumber, "%s", "the function's arithmetic on its numbers has no value, as for a division by zero");
      }
    }
  }

  auto value_of = [&](Step::Hole const& hole) -> long double {
    if (hole.is_number) return hole.working ? hole.working(numbers).value : numbers[hole.slot];
    if (hole.slot < 0) return zeroed + hole.offset + (hole.slot == Plan::scratch.slot ? uintptr_t(plan.zeroed_bytes) : 0);
    Size zeros = plan.tensors[hole.slot].zeros;
    if (zeros >= 0) return zeroed + uintptr_t(zeros) + hole.offset;
    bool is_null = unread[hole.slot] || plan.tensors[hole.slot].is_empty();
    return is_null ? 0 : reinterpret_cast<uintptr_t>(addresses[hole.slot]) + hole.offset;
  };
  auto stream = static_cast<CUstream>(stream_handle);
  int status = in_context(descriptor.context, [&]() -> int {
    if (plan.zeroed_bytes != 0) {
      if (CUresult result = descriptor.driver.fill(zeroed, 0, plan.zeroed_bytes, stream)) return result;
    }
    for (Step const& step : plan.steps) {
      alignas(16) char arguments[32768];  // the most that a kernel can take
      std::memcpy(arguments, step.arguments.data(), step.arguments.size());
      for (Step::Hole const& hole : step.holes) hole.fill(arguments + hole.at, value_of(hole));
      for (auto const& [hole, encoding] : step.maps) {
        auto* address = reinterpret_cast<void*>(uintptr_t(value_of(hole)));
        if (CUresult result = encoding.encode(descriptor.driver, address, arguments + hole.at)) return result;
      }
      if (int result = step.kernel->enqueue(step.target, arguments, step.blocks, step.parts, stream)) return result;
    }
    return CUDA_SUCCESS;
  });
  if (status == kRefusedByKernel) return fail(kUnsupportedShape, "%s", "CUTLASS refused these sizes");
  return status == CUDA_SUCCESS ? kSuccess : fail(kCudaError, "a launch failed with CUresult %d", status);
}

}  // namespace cutlass_ops::exported
