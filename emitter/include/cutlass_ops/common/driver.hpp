// Starts a kernel through entry points of the driver that the caller has looked up, so nothing links against it.
#pragma once
#include <cuda.h>
#include <vector_types.h>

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
};

// Every other status is a CUresult.
constexpr int kRefusedByKernel = -1;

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

// Does the work on the target's device, and leaves the thread's context as it was.
template <class Work> int in_context(Target const& target, Work work) {
  CUcontext current = nullptr;
  if (CUresult result = target.driver->current_context(&current)) return result;
  bool const switched = current != target.context;
  if (switched) {
    if (CUresult result = target.driver->push_context(target.context)) return result;
  }
  int status = work();
  if (switched) target.driver->pop_context(&current);
  return status;
}

}  // namespace cutlass_ops
