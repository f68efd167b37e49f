// The epilogue's node for a matrix that TMA cannot address, as its lines start anywhere or are unevenly spaced pixels.
// It passes through shared memory all the same, so that the threads can store it side by side along each line.
#pragma once
#include "cutlass_ops/epilogue/pixels.hpp"
#include "cutlass_ops/sm90/staging.hpp"

namespace cutlass_ops::sm90 {

// Every line starts and ends on a multiple of kVector elements. Two teams store kJoined subtiles of a column at once.
template <class Map, class Element, bool kByRows, int kLine, int kVector, int kJoined, class Arguments,
          class Base = Staged<Map, Element, kByRows, kLine, 0, Arguments, kJoined == 1 ? kStoreStages<Map> : 2 * kJoined>>
struct LineStore : Base {
  using Base::Base;
  using Value = ValueType<Element>;
  static constexpr bool kIsFlushed = true;
  static constexpr int kAlong = kJoined * Base::kAlong, kLines = Base::kLines, kPerWord = 16 / sizeof(Element);

  CUTLASS_DEVICE void prepare() const {}
  CUTLASS_DEVICE void transfer(int, Corner, uint64_t*) const {}

  CUTLASS_DEVICE static int buffer(int stage, Corner corner) {
    return kJoined == 1 ? stage : unsigned(corner.column) / Map::kSubtileN % 2 * kJoined + unsigned(corner.row) / Map::kSubtileM;
  }
  template <class Turn, class Values> CUTLASS_DEVICE void store(Turn const& subtile, Values const& values) const {
    auto elements = narrow<Element>(values);
    this->template move<true>(buffer(subtile.store_stage, subtile), elements);
  }
  template <class Word> CUTLASS_DEVICE Word read(int first, unsigned line, unsigned along) const {
    if constexpr (kJoined > 1) first += along / Base::kAlong, along %= Base::kAlong;
    return *reinterpret_cast<Word const*>(kByRows ? this->at(first, line, along) : this->at(first, along, line));
  }

  CUTLASS_DEVICE static Strided<Element> const& whole(Strided<Element> const& arguments) { return arguments; }
  CUTLASS_DEVICE static Strided<Element> const& whole(PixelArguments<Strided<Element>> const& arguments) { return arguments.whole; }
  CUTLASS_DEVICE static int64_t pixel_offset(Strided<Element> const&, int) { return 0; }
  CUTLASS_DEVICE static int64_t pixel_offset(PixelArguments<Strided<Element>> const& arguments, int line) { return arguments.offset(line); }

  // What is ready to be stored.
  struct Lines {
    Element* target;
    int64_t pitch;
    int buffer, first, count, length;
  };

  CUTLASS_DEVICE void store_vectors(Lines lines) const {
    using Word = cute::uint_byte_t<sizeof(Element) * kVector>;
    constexpr int kLanes = kAlong / kVector, kAtOnce = Map::kThreads / kLanes;
    constexpr int kHeld = kLines >= 4 * kAtOnce ? 4 : (kLines + kAtOnce - 1) / kAtOnce;
    unsigned along = unsigned(this->site.thread) % kLanes * kVector, line = unsigned(this->site.thread) / kLanes;
    Element* target = lines.target + line * lines.pitch + along;
    CUTLASS_PRAGMA_NO_UNROLL
    for (; int(line) < lines.count && int(along) < lines.length; line += kHeld * kAtOnce) {
      Word words[kHeld];
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kHeld; ++i) words[i] = read<Word>(lines.buffer, line + i * kAtOnce, along);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kHeld; ++i, target += kAtOnce * lines.pitch) {
        int own = line + i * kAtOnce;
        if (own < lines.count) *reinterpret_cast<Word*>(target + pixel_offset(this->arguments, lines.first + own)) = words[i];
      }
    }
  }

  // A whole line has one aligned word of 16 bytes fewer than it has lanes. Its two ends make up one more, and go
  // element by element. A thread's lines are so far apart that all start at the same place in a word.
  static constexpr int kWords = kAlong / kPerWord;
  static constexpr bool kRealigns = CUTLASS_OPS_REALIGNS && kVector < kPerWord && kWords >= kPerWord && Map::kThreads / kWords % kPerWord == 0;

  CUTLASS_DEVICE void store_realigned(Lines lines) const {
    constexpr int kAtOnce = Map::kThreads / kWords;
    unsigned lane = unsigned(this->site.thread) % kWords, line = unsigned(this->site.thread) / kWords;
    Element* target = lines.target + line * lines.pitch;
    unsigned bytes = -unsigned(reinterpret_cast<uint64_t>(target)) % 16, head = bytes / sizeof(Element);
    unsigned end = lane % kPerWord + (lane < head ? 0 : kAlong - kPerWord);
#pragma unroll 2
    for (; int(line) < lines.count; line += kAtOnce, target += kAtOnce * lines.pitch) {
      uint4 low = read<uint4>(lines.buffer, line, lane * kPerWord), high = read<uint4>(lines.buffer, line, (lane + 1) % kWords * kPerWord);
      Element last = read<Element>(lines.buffer, line, end);
      unsigned parts[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 6; ++i) parts[i] = bytes & 8 ? parts[i + 2] : parts[i];
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 5; ++i) parts[i] = bytes & 4 ? parts[i + 1] : parts[i];
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; sizeof(Element) < 4 && i < 4; ++i) parts[i] = __funnelshift_r(parts[i], parts[i + 1], 8 * bytes);
      if (lane < kWords - 1) *reinterpret_cast<uint4*>(target + head + lane * kPerWord) = {parts[0], parts[1], parts[2], parts[3]};
      if (lane < kPerWord) target[end] = last;
    }
  }

  CUTLASS_DEVICE void flush(int stage, Corner corner) const {
    if (kJoined > 1 && corner.row + Map::kSubtileM < Map::kTileM) return;
    if (kJoined > 1) corner.row = 0;
    Site const& site = this->site;
    Strided<Element> const& matrix = whole(this->arguments);
    int row = site.row + corner.row, column = site.column + corner.column, rows = site.m - row, columns = site.n - column;
    Lines lines{matrix.data + offset_of(matrix.strides, site.batch, row, column), cute::get<kByRows ? kRow : kColumn>(matrix.strides),
                buffer(stage, corner), kByRows ? row : column, min(kByRows ? rows : columns, kLines), kByRows ? columns : rows};
    if (kRealigns && lines.length >= kAlong) {
      if constexpr (kRealigns) store_realigned(lines);
    } else {
      store_vectors(lines);
    }
    __syncwarp();
  }
};

}  // namespace cutlass_ops::sm90
