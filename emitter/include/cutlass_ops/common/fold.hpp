// Folds the rows of each window of an image into its channels, and fills the rest of each pixel with zeros.
// A whole window is then one contiguous stretch, however few channels the image has.
#pragma once
#include "cutlass_ops/common/elementwise.hpp"

namespace cutlass_ops::elementwise {

// A thread writes one pixel, which has kWidth elements.
template <int kRows, int kChannels, int kWidth, int kStride, int kDilation, class Element, int kVector> struct Fold {
  static constexpr int kThreads = 256;

  Tensor<Element, 4> source;
  Element* target;
  Divisor down, across;  // of the target
  int64_t pixels;
  int lines, positions;  // of the source
  int first_line, first_position;

  CUTLASS_OPS_DEVICE void run() const {
    int64_t pixel = int64_t(blockIdx.x) * kThreads + threadIdx.x, p, q, image = down.divide(across.divide(pixel, q), p);
    int h = first_line + int(p) * kStride, w = first_position + int(q);
    wait_for_predecessor();
    if (pixel >= pixels) return;
    Pack<Element, kVector> packs[kWidth / kVector] = {};
#pragma unroll
    for (int r = 0; r < kRows; ++r, h += kDilation) {
      if (unsigned(h) >= unsigned(lines) || unsigned(w) >= unsigned(positions)) continue;
      Element const* first = source.data + image * source.strides[0] + h * source.strides[1] + w * source.strides[2];
#pragma unroll
      for (int c = 0; c < kChannels; ++c) packs[(r * kChannels + c) / kVector].elements[(r * kChannels + c) % kVector] = first[c * source.strides[3]];
    }
    auto* words = reinterpret_cast<typename Pack<Element, kVector>::Word*>(target + pixel * kWidth);
#pragma unroll
    for (int i = 0; i < kWidth / kVector; ++i) store_whole(words + i, packs[i].word);
  }
};

// The transpose of that: a thread adds up the places to which one element of the image is folded.
template <int kRows, int kChannels, int kWidth, int kStride, int kDilation> struct Unfold {
  static constexpr int kThreads = 256;

  float const* source;
  float* target;
  Divisor down, across;  // of the target
  int64_t pixels;
  int lines, positions;  // of the source
  int first_line, first_position;

  CUTLASS_OPS_DEVICE void run() const {
    uint64_t element = uint64_t(blockIdx.x) * kThreads + threadIdx.x;
    int64_t pixel = element / kChannels, h, w, image = down.divide(across.divide(pixel, w), h);
    int q = int(w) - first_position;
    float const* first = source + (image * lines * positions + q) * kWidth + element % kChannels;
    wait_for_predecessor();
    if (pixel >= pixels) return;
    float terms[kRows], sum = 0;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      unsigned distance = int(h) - first_line - r * kDilation, p = distance / kStride;
      bool is_met = int(distance) >= 0 && distance % kStride == 0 && p < lines && unsigned(q) < unsigned(positions);
      terms[r] = is_met ? first[int64_t(p) * (positions * kWidth) + r * kChannels] : 0;
    }
#pragma unroll
    for (float term : terms) sum += term;
    target[element] = sum;
  }
};

}  // namespace cutlass_ops::elementwise
