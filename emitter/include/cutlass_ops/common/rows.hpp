// A formula over rows that it also reduces: norms, softmax, their gradients, and sums down the columns.
//
// A team of threads takes a row and keeps it in registers, or reads it again if it is too long. The formula runs once
// for each phase. It gets the totals that earlier phases have completed, and the compiler drops what a phase leaves
// unused. Every sum is taken in a fixed order.
#pragma once
#include "cutlass_ops/common/combining.hpp"
#include "cutlass_ops/common/elementwise.hpp"

namespace cutlass_ops::rows {

using namespace elementwise;

// A block takes one chunk of the columns, and belongs to one of the groups among which the rows are dealt out.
template <int kRank> struct Rows {
  int64_t rows, columns, groups;
  Divisor chunks, along[kRank - 1];
};

// The base of the operands that reduce. Unlike the others they see every phase.
struct Reducing : Operand {
  CUTLASS_OPS_DEVICE void begin() {}
  template <class... Unused> CUTLASS_OPS_DEVICE void share(Unused const&...) {}
  template <class... Unused> CUTLASS_OPS_DEVICE void collect(Unused const&...) {}
  template <class... Unused> CUTLASS_OPS_DEVICE void end(Unused const&...) {}
};

// A thread has kVectors vectors of each of kAtOnce rows. The last phase makes the outputs.
template <int kAxes, int kElements, int kVectors_, int kAtOnce_, int kTeam_, int kTeams_, int kLast_, bool kStreams_,
          bool kHasShortVectors, bool kHasRowOutputs>
struct RowsOf {
  static constexpr int kRank = kAxes, kVector = kElements, kVectors = kVectors_, kAtOnce = kAtOnce_, kLast = kLast_;
  static constexpr int kTeam = kTeam_, kTeams = kTeams_, kUnroll = kVectors * kAtOnce, kSpan = kTeam * kVectors * kVector;
  static constexpr bool kStreams = kStreams_;

  // One that does not exist has a count of 0, and an address that does.
  struct Site : WalkOf<kAxes, kElements, 1, 1, kHasShortVectors>::Site {
    bool is_first;  // turn of the block's loop over rows
    int64_t ahead;  // to the row of the next turn, or 0
  };

  struct Turn {
    int64_t group, first, step, start;
    int parity;
  };

  CUTLASS_OPS_DEVICE static int lane() { return threadIdx.x % kTeam; }
  CUTLASS_OPS_DEVICE static int team() { return threadIdx.x / kTeam; }

  CUTLASS_OPS_DEVICE static Site locate(Rows<kRank> const& space, Turn const& turn, int64_t start, int i) {
    int64_t row = turn.first + i / kVectors * kTeams + team(), column = start + (i % kVectors * kTeam + lane()) * kVector;
    bool exists = row < space.rows && column < space.columns;
    Site site{};
    site.count = exists ? min(space.columns - column, int64_t(kVector)) : 0;
    site.is_first = turn.first < turn.step, site.ahead = row + turn.step < space.rows ? turn.step : 0;
    site.at[kRank - 1] = column < space.columns ? column : 0, row = min(row, space.rows - 1);
#pragma unroll
    for (int axis = kRank - 2; axis > 0; --axis) row = space.along[axis].divide(row, site.at[axis]);
    site.at[0] = row;
    return site;
  }

  template <int kPhase, class Each> CUTLASS_OPS_DEVICE static void take(Each& operand, int i, Site const& site, Turn const& turn) {
    if constexpr (__is_base_of(Reducing, Each)) operand.template take<kPhase>(i, site, turn);
    else if constexpr (kPhase == kLast) operand.store(site);
  }

  template <class Each, class Action> CUTLASS_OPS_DEVICE static void if_reducing(Each& operand, Action action) {
    if constexpr (__is_base_of(Reducing, Each)) action(operand);
  }

  template <int kPhase, class Formula, class... Operands>
  CUTLASS_OPS_DEVICE static void phases(Rows<kRank> const& space, Turn const& turn, Formula formula, Operands&... operands) {
#pragma unroll 1
    for (int64_t start = turn.start;; start += kSpan) {
      if constexpr (kStreams || kPhase == 0) {
#pragma unroll
        for (int i = 0; i < kUnroll; ++i) (operands.load(i, locate(space, turn, start, i)), ...);
      }
#pragma unroll
      for (int i = 0; i < kUnroll; ++i) {
#pragma unroll
        for (int j = 0; j < kVector; ++j) formula(operands.at(i, j)...);
        if (Site site = locate(space, turn, start, i); site.count > 0) (take<kPhase>(operands, i, site, turn), ...);
      }
      if (!kStreams || start + kSpan >= space.columns) break;
    }
    if constexpr (kPhase < kLast || kHasRowOutputs) {
      (if_reducing(operands, [&](auto& each) { each.share(kPhase, turn); }), ...);
      if constexpr (kTeam > 32) __syncthreads();
      (if_reducing(operands, [&](auto& each) { each.collect(kPhase, turn, space); }), ...);
    }
    if constexpr (kPhase < kLast) phases<kPhase + 1>(space, turn, formula, operands...);
  }

  template <class Formula, class... Operands>
  CUTLASS_OPS_DEVICE static void run(Rows<kRank> const& space, Formula formula, Operands... operands) {
    int64_t chunk, group = space.chunks.divide(blockIdx.x, chunk);
    Turn turn{group, group * (kTeams * kAtOnce), space.groups * (kTeams * kAtOnce), chunk * kSpan, 0};
    (if_reducing(operands, [](auto& each) { each.start(); }), ...);
    wait_for_predecessor();
#pragma unroll 1
    for (; turn.first < space.rows; turn.first += turn.step, turn.parity ^= 1) {
      (if_reducing(operands, [](auto& each) { each.begin(); }), ...);
      phases<0>(space, turn, formula, operands...);
    }
    (if_reducing(operands, [&](auto& each) { each.end(turn, space); }), ...);
  }
};

template <class Element, class Partial> CUTLASS_OPS_DEVICE Element stored(Partial value) {
  if constexpr (__is_class(Element)) return Element(float(value));
  else if constexpr (Element(0.5) != Element(0)) return Element(value);  // A float or a bool
  else return Element(to_integer<Element>(value));
}

// A tensor that is the same in every row is read once.
template <class Walk, class Base> struct Once : Base {
  CUTLASS_OPS_DEVICE void load(int i, typename Walk::Site const& site) {
    if (i < Walk::kVectors && (Walk::kStreams || site.is_first)) Base::load(i, site);
  }
  CUTLASS_OPS_DEVICE auto at(int i, int j) const { return Base::at(i % Walk::kVectors, j); }
};

// A block that takes many turns has L2 fetch the next one's rows, which costs no registers.
template <class Walk, class Base> struct Ahead : Base {
  CUTLASS_OPS_DEVICE void load(int i, typename Walk::Site const& site) {
    Base::load(i, site);
    auto* next = this->address(site) + site.ahead * this->tensor.strides[0];
    asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(next)));
  }
};

template <class Walk, class Partial> struct Totals {
  Partial values[Walk::kAtOnce];
};

template <class Walk, class Partial> struct Total : Operand {
  Totals<Walk, Partial> const& totals;

  CUTLASS_OPS_DEVICE Partial at(int i, int) const { return totals.values[i / Walk::kVectors]; }
};

// Adds up a row in one phase. kNumber gives it shared memory of its own.
template <class Walk, class Op, class Partial, int kPhase, int kNumber> struct Term : Reducing {
  static constexpr int kWarps = (Walk::kTeam + 31) / 32;
  using Turn = typename Walk::Turn;
  Totals<Walk, Partial>& totals;
  Partial terms[Walk::kVector];

  // With two sets, a turn can start while other warps still read the last one's.
  CUTLASS_OPS_DEVICE static Partial* shared(Turn const& turn, int row) {
    __shared__ Partial partials[2][Walk::kAtOnce][Walk::kTeams][kWarps];
    return partials[turn.parity][row][Walk::team()];
  }

  template <int kLanes> CUTLASS_OPS_DEVICE static Partial across(Partial value) {
#pragma unroll
    for (int bit = 1; bit < kLanes; bit *= 2) value = Op::combine(value, __shfl_xor_sync(~0u, value, bit));
    return value;
  }

  CUTLASS_OPS_DEVICE Partial& at(int, int j) { return terms[j]; }
  CUTLASS_OPS_DEVICE void start() {}
  CUTLASS_OPS_DEVICE void begin() {
#pragma unroll
    for (Partial& value : totals.values) value = Op::template identity<Partial>();
  }

  template <int kNow> CUTLASS_OPS_DEVICE void take(int i, typename Walk::Site const& site, Turn const&) {
    if constexpr (kNow == kPhase) {
      Partial value = terms[0];
#pragma unroll
      for (int j = 1; j < Walk::kVector; ++j) {
        if (site.is_whole() || j < site.count) value = Op::combine(value, terms[j]);
      }
      totals.values[i / Walk::kVectors] = Op::combine(totals.values[i / Walk::kVectors], value);
    }
  }

  CUTLASS_OPS_DEVICE void share(int phase, Turn const& turn) {
#pragma unroll
    for (int row = 0; row < (phase == kPhase ? Walk::kAtOnce : 0); ++row) {
      totals.values[row] = across<kWarps == 1 ? Walk::kTeam : 32>(totals.values[row]);
      if (kWarps > 1 && threadIdx.x % 32 == 0) shared(turn, row)[Walk::lane() / 32] = totals.values[row];
    }
  }

  CUTLASS_OPS_DEVICE void collect(int phase, Turn const& turn, Rows<Walk::kRank> const&) {
#pragma unroll
    for (int row = 0; row < (phase == kPhase && kWarps > 1 ? Walk::kAtOnce : 0); ++row) {
      totals.values[row] = shared(turn, row)[0];
#pragma unroll
      for (int warp = 1; warp < kWarps; ++warp) totals.values[row] = Op::combine(totals.values[row], shared(turn, row)[warp]);
    }
  }
};

// A reduction of each row that is only stored.
template <class Walk, class Op, class Partial, int kNumber, class Element>
struct ToColumn : Term<Walk, Op, Partial, Walk::kLast, kNumber> {
  Tensor<Element, Walk::kRank> const& tensor;

  CUTLASS_OPS_DEVICE void collect(int phase, typename Walk::Turn const& turn, Rows<Walk::kRank> const& space) {
    Term<Walk, Op, Partial, Walk::kLast, kNumber>::collect(phase, turn, space);
#pragma unroll
    for (int row = 0; row < (phase == Walk::kLast ? Walk::kAtOnce : 0); ++row) {
      auto site = Walk::locate(space, turn, 0, row * Walk::kVectors);
      if (Walk::lane() == 0 && site.count > 0) {
        tensor.data[site.template offset<-1>(tensor.strides)] = stored<Element>(this->totals.values[row]);
      }
    }
  }
};

// A value that is the same along its row.
template <class Walk, class Value, class Element> struct PerRow : Operand {
  Tensor<Element, Walk::kRank> const& tensor;
  Value values[Walk::kVector];

  CUTLASS_OPS_DEVICE Value& at(int, int j) { return values[j]; }
  CUTLASS_OPS_DEVICE void store(typename Walk::Site const& site) {
    if (site.at[Walk::kRank - 1] == 0) tensor.data[site.template offset<-1>(tensor.strides)] = stored<Element>(values[0]);
  }
};

template <class Walk, class Partial> CUTLASS_OPS_DEVICE Partial* exchange() {
  __shared__ Partial values[Walk::kTeams * Walk::kTeam * Walk::kVector];
  return values;
}

// Reduces the columns over one group's rows. The tensor's first axis is the group.
template <class Walk, class Op, class Partial, class Element> struct ToRow : Reducing {
  static constexpr int kVector = Walk::kVector, kWidth = Walk::kTeam * kVector;
  Tensor<Element, Walk::kRank> const& tensor;
  Partial terms[kVector], sums[Walk::kVectors][kVector];

  CUTLASS_OPS_DEVICE Element& result(int64_t group, int64_t column) const {
    return tensor.data[group * tensor.strides[0] + column * tensor.strides[Walk::kRank - 1]];
  }
  CUTLASS_OPS_DEVICE Partial& at(int, int j) { return terms[j]; }
  CUTLASS_OPS_DEVICE void start() {
#pragma unroll
    for (int i = 0; i < Walk::kVectors * kVector; ++i) sums[i / kVector][i % kVector] = Op::template identity<Partial>();
  }

  template <int kNow> CUTLASS_OPS_DEVICE void take(int i, typename Walk::Site const& site, typename Walk::Turn const& turn) {
#pragma unroll
    for (int j = 0; j < (kNow == Walk::kLast ? kVector : 0); ++j) {
      if constexpr (Walk::kStreams) {  // The block is one team with one row, and the tensor has partial results.
        if (j < site.count) {
          Element& kept = result(turn.group, site.at[Walk::kRank - 1] + j);
          kept = site.is_first ? terms[j] : Op::combine(kept, terms[j]);
        }
      } else {
        sums[i % Walk::kVectors][j] = Op::combine(sums[i % Walk::kVectors][j], terms[j]);
      }
    }
  }

  CUTLASS_OPS_DEVICE void end(typename Walk::Turn const& turn, Rows<Walk::kRank> const& space) {
    Partial* values = exchange<Walk, Partial>();
#pragma unroll
    for (int v = 0; v < (Walk::kStreams ? 0 : Walk::kVectors); ++v) {
      __syncthreads();
#pragma unroll
      for (int j = 0; j < kVector; ++j) values[threadIdx.x * kVector + j] = sums[v][j];
      __syncthreads();
      for (int place = threadIdx.x; place < kWidth; place += Walk::kTeams * Walk::kTeam) {
        Partial value = values[place];
#pragma unroll
        for (int team = 1; team < Walk::kTeams; ++team) value = Op::combine(value, values[team * kWidth + place]);
        if (int64_t column = turn.start + v * kWidth + place; column < space.columns) result(turn.group, column) = stored<Element>(value);
      }
    }
  }
};

}  // namespace cutlass_ops::rows
