// What an export's generated planning code works with: the call's tensors, its requirements, and its launches.
#pragma once
#include <cstdint>
#include <iterator>
#include <limits>
#include <type_traits>
#include <utility>
#include <vector>

#include "cutlass_ops/export/kernel.hpp"
#include "cutlass_ops/export/number.hpp"
#include "cutlass_ops/export/tensor_map.hpp"

namespace cutlass_ops::exported {

// In the order of the public enumeration.
enum Status {
  kSuccess, kNullArgument, kUnsupportedShape, kUnsupportedStrides, kMisaligned, kOverlap, kOutOfMemory, kNoDevice, kCudaError,
  kUnsupportedNumber
};

// Thrown while planning, and caught before it can leave the library.
struct Refusal {
  Status status;
  char const* reason;
  char const* operand = "";
};

// Wide enough that no product of a few sizes wraps before it is checked.
using Size = __int128;
using Sizes = std::initializer_list<Size>;

inline Size floor_div(Size a, Size b) { return b == 0 ? 0 : a / b - (a % b != 0 && (a < 0) != (b < 0)); }
inline Size ceil_div(Size a, Size b) { return -floor_div(-a, b); }
inline Size mod(Size a, Size b) { return b == 0 ? 0 : a - floor_div(a, b) * b; }
inline Size min(Size a, Size b) { return a < b ? a : b; }
inline Size max(Size a, Size b) { return a > b ? a : b; }
inline Size magnitude(Size a) { return max(a, -a); }
inline Size shifted(Size a, Size b) { return a << int(min(max(b, 0), 126)); }
inline Size bit_length(Size a) { return a > 0 ? 1 + bit_length(a >> 1) : 0; }

inline void require(bool holds, Status status, char const* reason) {
  if (!holds) throw Refusal{status, reason};
}

// Memory whose address each run supplies.
struct Buffer {
  int slot;
};

struct Tensor : Buffer {
  char const* name;
  int element_bytes, alignment;
  bool is_output;
  std::vector<int> order;      // of the axes, from the densest
  std::vector<int> broadcast;  // the axes of stride 0
  std::vector<Size> shape, strides;
  Size zeros = -1;  // if it is empty and zeros stand in for it: where they are in the workspace

  template <class Given> Tensor& with(Given const& given) {
    shape.assign(std::begin(given.shape), std::end(given.shape));
    strides.assign(std::begin(given.strides), std::end(given.strides));
    return *this;
  }

  bool is_empty() const {
    for (Size extent : shape) {
      if (extent == 0) return true;
    }
    return false;
  }

  // Gives the strides that mean nothing the values of a packed tensor, which suit every kernel.
  void tidy() {
    Size reach = 1;
    for (int axis : order) {
      if (shape[axis] <= 1 || is_empty() || zeros >= 0) strides[axis] = reach;
      reach = magnitude(strides[axis]) * (shape[axis] == 0 ? 16 : shape[axis]);
    }
    for (int axis : broadcast) {
      if (shape[axis] <= 1 || is_empty() || zeros >= 0) strides[axis] = 0;
    }
  }

  // In bytes from its address, over the axes whose stride is not a multiple of `period`.
  struct Range {
    Size low, high;
  };
  Range range(Size period = 0) const {
    Range range{0, element_bytes};
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      Size step = strides[axis] * element_bytes;
      if (period == 0 || step % period != 0) (step < 0 ? range.low : range.high) += (shape[axis] - 1) * step;
    }
    return range;
  }
};

// One launch: its arguments, with holes for what each run supplies.
struct Step {
  struct Hole {
    size_t at;
    int slot;
    bool is_number;
    int64_t offset;
    void (*fill)(char* target, long double value);  // which holds any address, integer or double
    Working working = nullptr;                      // for a number that is not passed as it is
  };

  Kernel const* kernel;
  unsigned blocks, parts;  // The second multiplies the kernel's cluster.
  std::vector<char> arguments;
  std::vector<Hole> holes;
  std::vector<std::pair<Hole, Encoding>> maps;
  Target target{};

  template <class T> static void write(char* target, long double value) {
    T converted = T(value);
    std::memcpy(target, &converted, sizeof(T));
  }

  template <class T> static Size fitted(Size value) {
    if constexpr (std::numeric_limits<T>::is_integer) {
      bool fits = value >= Size(std::numeric_limits<T>::min()) && value <= Size(std::numeric_limits<T>::max());
      require(fits, kUnsupportedShape, "an extent or a stride is too large for the kernel's integers");
    }
    return value;
  }
  template <class T> static std::vector<T> all_fitted(Sizes sizes) {
    std::vector<T> all;
    for (Size size : sizes) all.push_back(T(fitted<T>(size)));
    return all;
  }

  template <class T> void set(size_t at, Size value) { write<T>(arguments.data() + at, fitted<T>(value)); }
  void map(size_t at, Buffer buffer, Size offset, int element, int swizzle, Sizes extents, Sizes strides, Sizes box, Sizes steps,
           Sizes lower, Sizes upper) {
    maps.push_back({{at, buffer.slot, false, int64_t(offset), nullptr},
                    {element, swizzle, all_fitted<cuuint64_t>(extents), all_fitted<cuuint64_t>(strides), all_fitted<cuuint32_t>(box),
                     all_fitted<cuuint32_t>(steps), all_fitted<int>(lower), all_fitted<int>(upper)}});
  }
  void point(size_t at, Buffer buffer, Size offset = 0) {
    holes.push_back({at, buffer.slot, false, int64_t(offset), write<uint64_t>});
  }
  template <class T> void number(size_t at, int slot) { holes.push_back({at, slot, true, 0, write<T>}); }
  template <class T> void worked(size_t at, Working working) {
    if constexpr (std::is_same_v<T, int64_t>) {
      working = [working](long double const* numbers) { return python::as_int64(working(numbers)); };
    }
    holes.push_back({at, 0, true, 0, write<T>, std::move(working)});
  }
};

struct Plan {
  std::vector<Tensor> tensors;
  Size sm_count, device;
  std::vector<Step> steps;
  std::vector<std::pair<Working, char const*>> conditions;  // on each run's numbers, with their texts
  // The workspace's two parts. The first is cleared before each run.
  static constexpr Buffer zeroed{-1}, scratch{-2};
  Size zeroed_bytes = 0, scratch_bytes = 0;

  Step& add(Kernel const& kernel, Size blocks = 0, unsigned parts = 1) {
    steps.push_back({&kernel, unsigned(blocks), parts, std::vector<char>(kernel.argument_bytes), {}, {}});
    return steps.back();
  }

  // No kernel takes an empty sum, so it becomes one over so many zeros.
  void sum_zeros_if_empty(std::initializer_list<std::pair<int, int>> axes, Size extent) {
    for (auto [slot, axis] : axes) {
      if (tensors[slot].shape[axis] != 0) return;
    }
    for (auto [slot, axis] : axes) tensors[slot].shape[axis] = extent, tensors[slot].zeros = 0;
  }
};

}  // namespace cutlass_ops::exported
