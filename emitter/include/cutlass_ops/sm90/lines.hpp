// The epilogue's node for a matrix that TMA cannot address, as its lines start anywhere.
//
// The whole tile waits in shared memory until the accumulators are gone. Only then are there registers enough to store
// several lines at a time, in aligned words of 16 bytes.
#pragma once
#include "cutlass_ops/common/elements.hpp"
#include "cutlass_ops/sm90/staging.hpp"

namespace cutlass_ops::sm90 {

// A further word keeps the lines in different banks.
template <class Element, int kLines, int kLength> struct alignas(16) Lines {
  Element lines[kLines][kLength + 16 / sizeof(Element)];
};

template <class Map, class Element, bool kByRows, int kLength = kByRows ? Map::kTileN : Map::kTileM,
          class Base = Node<Map, Strided<Element>, Lines<Element, kByRows ? Map::kTileM : Map::kTileN, kLength>>>
struct LineStore : Base {
  using Base::Base;
  using Value = ValueType<Element>;
  static constexpr bool kEndsWithStores = true;
  static constexpr int kPerWord = 16 / sizeof(Element), kWords = kLength / kPerWord;
  static constexpr int kLanes = kWords <= 8 ? 8 : kWords <= 16 ? 16 : kWords <= 32 ? 32 : 64, kAtOnce = Map::kThreads / kLanes;
  static constexpr int kEnds = (2 * kPerWord + kLanes - 1) / kLanes, kApart = kAtOnce > kPerWord ? kAtOnce : kPerWord;
  static constexpr int kCount = kByRows ? Map::kTileM : Map::kTileN;
  static constexpr int kHeld = kCount % (8 * kApart) == 0 ? 8 : kCount % (4 * kApart) == 0 ? 4 : kCount % (2 * kApart) == 0 ? 2 : 1;

  template <class Values> CUTLASS_DEVICE void store(Corner corner, Values const& values) const {
    auto elements = narrow<Element>(values);
    Corner own = Map::corner(this->site.thread, 0, 0);
    move_fragment<Map, kByRows, true>(this->site.thread, elements, [&](unsigned row, unsigned column) {
      row += corner.row - own.row, column += corner.column - own.column;
      return reinterpret_cast<char*>(&this->storage->lines[kByRows ? row : column][kByRows ? column : row]);
    });
  }

  // The 16 bytes that start so many bytes into the first of two words.
  CUTLASS_DEVICE static uint4 shifted(uint4 low, uint4 high, unsigned bytes) {
    unsigned parts[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 6; ++i) parts[i] = bytes & 8 ? parts[i + 2] : parts[i];
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 5; ++i) parts[i] = bytes & 4 ? parts[i + 1] : parts[i];
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; sizeof(Element) < 4 && i < 4; ++i) parts[i] = __funnelshift_r(parts[i], parts[i + 1], 8 * bytes);
    return {parts[0], parts[1], parts[2], parts[3]};
  }

  // Every kApart-th line from `line` on. Those all start at the same place in a word. Of each, a thread stores a word,
  // and elements from before the first word and after the last.
  CUTLASS_DEVICE void store_lines(int line, Element* target, int64_t step, int count, int length) const {
    unsigned bytes = -unsigned(reinterpret_cast<uint64_t>(target)) % 16;
    int lane = unsigned(this->site.thread) % kLanes, head = min(int(bytes / sizeof(Element)), length), places[kEnds];
    int start = head + lane * kPerWord, tail = length - (length - head) % unsigned(kPerWord), word = min(lane, kWords - 1);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kEnds; ++i) places[i] = min(lane + i * kLanes + (lane + i * kLanes < head ? 0 : tail - head), length);
    CUTLASS_PRAGMA_NO_UNROLL
    for (int first = 0; first < count; first += kHeld * kApart) {
      uint4 lows[kHeld], highs[kHeld];
      Element ends[kHeld][kEnds];
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kHeld; ++i) {
        Element const* source = this->storage->lines[kCount % kApart ? min(line + first, kCount - 1) : line + first + i * kApart];
        lows[i] = reinterpret_cast<uint4 const*>(source)[word], highs[i] = reinterpret_cast<uint4 const*>(source)[word + 1];
        CUTLASS_PRAGMA_UNROLL
        for (int j = 0; j < kEnds; ++j) ends[i][j] = source[places[j]];
      }
      __syncwarp();  // The compiler would put each load just before its store.
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kHeld; ++i, target += step) {
        bool is_real = line + first + i * kApart < count;
        uint4 whole = shifted(lows[i], highs[i], bytes);
        if (is_real && start < tail) elementwise::store_whole(reinterpret_cast<uint4*>(target + start), whole);
        CUTLASS_PRAGMA_UNROLL
        for (int j = 0; j < kEnds; ++j) {
          if (is_real && places[j] < length) target[places[j]] = ends[i][j];
        }
      }
    }
  }

  CUTLASS_DEVICE void end() const {
    Site const& site = this->site;
    int rows = min(site.m - site.row, Map::kTileM), columns = min(site.n - site.column, Map::kTileN);
    int64_t pitch = cute::get<kByRows ? kRow : kColumn>(this->arguments.strides);
    Element* corner = this->arguments.data + offset_of(this->arguments.strides, site.batch, site.row, site.column);
    Map::sync();
    CUTLASS_PRAGMA_NO_UNROLL
    for (int first = 0; first < kApart; first += kAtOnce) {
      int line = first + unsigned(site.thread) / kLanes;
      store_lines(line, corner + line * pitch, kApart * pitch, kByRows ? rows : columns, kByRows ? columns : rows);
    }
    if constexpr (Map::kThreads > 128) Map::sync();  // Two teams meet anyway, before the next tile is written.
  }
};

}  // namespace cutlass_ops::sm90
