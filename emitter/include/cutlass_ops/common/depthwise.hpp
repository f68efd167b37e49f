// Depthwise convolutions. They have no sum over channels for the tensor cores to take, so they multiply in f32.
//
// A thread has a few adjacent channels of a patch of outputs. It reads each line of the image that the patch meets
// once, and uses it for all the taps. The epilogue's operands are those of the elementwise kernel.
#pragma once
#include "cutlass_ops/common/elementwise.hpp"

namespace cutlass_ops::elementwise {

// Along one axis of a patch.
template <int kTaps_, int kStride_, int kDilation_, int kOutputs_> struct Sweep {
  static constexpr int kTaps = kTaps_, kStride = kStride_, kDilation = kDilation_, kOutputs = kOutputs_;
  static constexpr int kReach = (kOutputs - 1) * kStride + (kTaps - 1) * kDilation + 1;
  static_assert(kReach <= 32);

  // With which an output meets a pixel, or -1.
  CUTLASS_OPS_DEVICE static constexpr int tap(int output, int pixel) {
    int distance = pixel - output * kStride;
    return distance >= 0 && distance % kDilation == 0 && distance / kDilation < kTaps ? distance / kDilation : -1;
  }
};

CUTLASS_OPS_DEVICE float widened(f32, unsigned word, bool) { return __uint_as_float(word); }
CUTLASS_OPS_DEVICE float widened(bf16, unsigned word, bool is_upper) { return __uint_as_float(is_upper ? word & 0xffff0000 : word << 16); }
CUTLASS_OPS_DEVICE float widened(f16, unsigned word, bool is_upper) {
  f16 lower, upper;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(lower.bits), "=h"(upper.bits) : "r"(word));
  return is_upper ? upper : lower;
}

template <class Walk> struct Accumulator : Operand {
  float sums[Walk::kUnroll][Walk::kVector];

  CUTLASS_OPS_DEVICE float at(int i, int j) const { return sums[i][j]; }
};

template <class Element, int kVector, class Down, class Across> struct Depthwise {
  static constexpr int kThreads = 128, kChannels = 32, kLanes = kChannels / kVector, kPatches = kThreads / kLanes;
  static constexpr int kTaps = Down::kTaps * Across::kTaps;
  struct Walk : WalkOf<4, kVector, Across::kOutputs, kThreads, false> {
    // The patch's own offset is worked out only once.
    struct Site {
      int64_t image;
      int p, q, channel, i, j, count = kVector;

      CUTLASS_OPS_DEVICE bool is_whole() const { return true; }
      template <int kUnit> CUTLASS_OPS_DEVICE int64_t offset(int64_t const (&strides)[4]) const {
        int64_t first = image * strides[0] + p * strides[1] + q * strides[2] + (kUnit == 3 ? channel : channel * strides[3]);
        return first + (i * strides[1] + j * strides[2]);
      }
    };
  };
  struct alignas(4 * kVector) Values {
    float of[kVector];
  };

  struct Axis {
    Divisor patches;
    int first, pixels, outputs;
  };
  struct Arguments {
    Tensor<Element, 4> image, other;  // The second is the filter, or in wgrad the output's gradient.
    Axis h, w;
    Divisor groups;  // of kChannels
    int64_t patches;
    int channels;
  };

  struct Patch {
    int64_t image;
    int p, q;  // of its first output

    CUTLASS_OPS_DEVICE Patch(Arguments const& arguments, int64_t index) {
      int64_t down, across;
      image = arguments.h.patches.divide(arguments.w.patches.divide(index, across), down);
      p = int(down) * Down::kOutputs, q = int(across) * Across::kOutputs;
    }
  };

  // A bit for each of so many positions from `first` on, which says whether it lies within an extent.
  template <int kCount> CUTLASS_OPS_DEVICE static unsigned within(int first, int extent) {
    auto below = [](int end) { return __funnelshift_lc(~0u, 0, max(end, 0)); };
    return below(min(extent - first, kCount)) & ~below(-first);
  }

  // The compiler would make several instructions of each address, and take the words apart before it loads them.
  template <int kCount> CUTLASS_OPS_DEVICE static void read_line(Values (&line)[kCount], Element const* first, int stride, unsigned present) {
    constexpr int kBytes = kVector * sizeof(Element);
    uint64_t address = __cvta_generic_to_global(first);
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      unsigned words[4] = {};
#define CUTLASS_OPS_LOAD(text) \
  asm volatile("{ .reg .pred p; .reg .b64 a; setp.ne.u32 p, %4, 0; mad.wide.s32 a, %5, %6, %7; @p ld.global." text ", [a]; }" \
               : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])                                              \
               : "r"(present & 1u << j), "r"(stride), "r"(j * int(sizeof(Element))), "l"(address))
      if constexpr (kBytes == 2) CUTLASS_OPS_LOAD("u16 %0");
      if constexpr (kBytes == 4) CUTLASS_OPS_LOAD("b32 %0");
      if constexpr (kBytes == 8) CUTLASS_OPS_LOAD("v2.b32 {%0, %1}");
      if constexpr (kBytes == 16) CUTLASS_OPS_LOAD("v4.b32 {%0, %1, %2, %3}");
#undef CUTLASS_OPS_LOAD
#pragma unroll
      for (int v = 0; v < kVector; ++v) line[j].of[v] = widened(Element{}, words[v * sizeof(Element) / 4], v % 2);
    }
  }

  // Calls meet(row of outputs, row of taps, line of the image) for each pair of rows.
  template <class Meet> CUTLASS_OPS_DEVICE static void sweep(Arguments const& arguments, Patch patch, int channel, Meet meet) {
    auto const& strides = arguments.image.strides;
    int h = arguments.h.first + patch.p * Down::kStride, w = arguments.w.first + patch.q * Across::kStride;
    Element const* first = arguments.image.data + patch.image * strides[0] + h * strides[1] + w * strides[2] + channel;
    unsigned present = within<Across::kReach>(w, arguments.w.pixels);
#pragma unroll
    for (int i = 0; i < Down::kReach; ++i, first += strides[1]) {
      Values line[Across::kReach];
      read_line(line, first, strides[2], unsigned(h + i) < unsigned(arguments.h.pixels) ? present : 0);
#pragma unroll
      for (int output = 0; output < Down::kOutputs; ++output) {
        if (Down::tap(output, i) >= 0) meet(output, Down::tap(output, i), line);
      }
    }
  }

  CUTLASS_OPS_DEVICE static void add_products(Values& sums, Values const& left, Values const& right) {
#pragma unroll
    for (int v = 0; v < kVector; ++v) sums.of[v] = fmaf(left.of[v], right.of[v], sums.of[v]);
  }

  template <class Operand> CUTLASS_OPS_DEVICE static void hand(Operand&, int, Values const&) {}
  CUTLASS_OPS_DEVICE static void hand(Accumulator<Walk>& accumulator, int i, Values const& sums) {
#pragma unroll
    for (int v = 0; v < kVector; ++v) accumulator.sums[i][v] = sums.of[v];
  }

  template <class Formula, class... Operands> CUTLASS_OPS_DEVICE static void fprop(Arguments const& arguments, Formula formula, Operands... operands) {
    __shared__ Values weights[kTaps][kLanes + 1];
    int64_t group, index = arguments.groups.divide(blockIdx.x, group) * kPatches + threadIdx.x / kLanes;
    int lane = threadIdx.x % kLanes, channel = int(group) * kChannels + lane * kVector;
    wait_for_predecessor();
#pragma unroll
    for (int start = 0; start < kChannels * kTaps; start += kThreads) {
      unsigned own = (start + threadIdx.x) / kTaps, tap = (start + threadIdx.x) % kTaps;
      auto const& strides = arguments.other.strides;
      if (int64_t filter = group * kChannels + own; own < kChannels && filter < arguments.channels) {
        weights[tap][own / kVector].of[own % kVector] =
            arguments.other.data[filter * strides[0] + tap / Across::kTaps * strides[1] + tap % Across::kTaps * strides[2]];
      }
    }
    __syncthreads();
    if (index >= arguments.patches || channel >= arguments.channels) return;

    Patch patch(arguments, index);
    Values sums[Down::kOutputs][Across::kOutputs] = {};
    sweep(arguments, patch, channel, [&](int output, int r, auto const& line) {
#pragma unroll
      for (int s = 0; s < Across::kTaps; ++s) {
        Values weight = weights[r * Across::kTaps + s][lane];
#pragma unroll
        for (int j = 0; j < Across::kOutputs; ++j) add_products(sums[output][j], line[j * Across::kStride + s * Across::kDilation], weight);
      }
    });

#pragma unroll
    for (int i = 0; i < Down::kOutputs; ++i) {
      int count = patch.p + i < arguments.h.outputs ? arguments.w.outputs - patch.q : 0;
      auto site = [&](int j) { return typename Walk::Site{patch.image, patch.p, patch.q, channel, i, j}; };
#pragma unroll
      for (int j = 0; j < Across::kOutputs; ++j) {
        if (i + j == 0 || j < count) (operands.load(j, site(j)), ...);
        (hand(operands, j, sums[i][j]), ...);
      }
#pragma unroll
      for (int j = 0; j < Across::kOutputs; ++j) {
#pragma unroll
        for (int v = 0; v < kVector; ++v) formula(operands.at(j, v)...);
        if (i + j == 0 || j < count) (operands.store(site(j)), ...);
      }
    }
  }

  // A block takes one slice of the patches, and leaves its sums in `partials`: (slices, filters, rows, columns).
  CUTLASS_OPS_DEVICE static void wgrad(Arguments const& arguments, Tensor<float, 4> const& partials) {
    __shared__ Values shared[kThreads / 32][kTaps][kLanes + 1];
    int64_t group, slice = arguments.groups.divide(blockIdx.x, group), step = arguments.groups.quotient(gridDim.x) * kPatches;
    int lane = threadIdx.x % kLanes, channel = int(group) * kChannels + lane * kVector;
    Values sums[kTaps] = {};
    wait_for_predecessor();
#pragma unroll 1
    for (int64_t index = slice * kPatches + threadIdx.x / kLanes; index < arguments.patches && channel < arguments.channels; index += step) {
      Patch patch(arguments, index);
      auto const& strides = arguments.other.strides;
      Element const* first = arguments.other.data + patch.image * strides[0] + patch.p * strides[1] + patch.q * strides[2] + channel;
      unsigned columns = within<Across::kOutputs>(patch.q, arguments.w.outputs), present[Down::kOutputs];
      Values gradients[Down::kOutputs][Across::kOutputs];
#pragma unroll
      for (int i = 0; i < Down::kOutputs; ++i, first += strides[1]) {
        read_line(gradients[i], first, strides[2], present[i] = patch.p + i < arguments.h.outputs ? columns : 0);
      }
      sweep(arguments, patch, channel, [&](int output, int r, auto const& line) {
#pragma unroll
        for (int j = 0; j < Across::kOutputs; ++j) {
          if (!(present[output] >> j & 1)) continue;  // Its zero would turn an infinite pixel into NaN.
#pragma unroll
          for (int s = 0; s < Across::kTaps; ++s) {
            add_products(sums[r * Across::kTaps + s], line[j * Across::kStride + s * Across::kDilation], gradients[output][j]);
          }
        }
      });
    }

#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
#pragma unroll
      for (int bit = kLanes; bit < 32; bit *= 2) {
#pragma unroll
        for (float& sum : sums[tap].of) sum += __shfl_xor_sync(~0u, sum, bit);
      }
      if (threadIdx.x % 32 < kLanes) shared[threadIdx.x / 32][tap][lane] = sums[tap];
    }
    __syncthreads();
    for (unsigned i = threadIdx.x; i < kChannels * kTaps; i += kThreads) {
      unsigned own = i / kTaps, tap = i % kTaps;
      float sum = 0;
#pragma unroll
      for (auto const& warp : shared) sum += warp[tap][own / kVector].of[own % kVector];
      auto const& strides = partials.strides;
      if (int64_t filter = group * kChannels + own; filter < arguments.channels) {
        partials.data[slice * strides[0] + filter * strides[1] + tap / Across::kTaps * strides[2] + tap % Across::kTaps * strides[3]] = sum;
      }
    }
  }
};

}  // namespace cutlass_ops::elementwise
