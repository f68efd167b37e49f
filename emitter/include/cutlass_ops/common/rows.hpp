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

// The base of the loads that start two turns before their values are used.
struct Early {};

// The base of the loads that are the same in every row. Unless the block takes many turns, they are repeated in each
// phase, so that they take registers only in those that use them.
struct Shared {};

// A thread has kVectors vectors of each of kAtOnce rows. The last phase makes the outputs.
template <int kAxes, int kElements, int kVectors_, int kAtOnce_, int kTeam_, int kTeams_, int kLast_, bool kStreams_,
          bool kLoadsEarly, bool kHasShortVectors, bool kHasRowOutputs>
struct RowsOf {
  static constexpr int kRank = kAxes, kVector = kElements, kVectors = kVectors_, kAtOnce = kAtOnce_, kLast = kLast_;
  static constexpr int kTeam = kTeam_, kTeams = kTeams_, kUnroll = kVectors * kAtOnce, kSpan = kTeam * kVectors * kVector;
  static constexpr bool kStreams = kStreams_;

  // One that does not exist has a count of 0, and an address that does.
  struct Site : WalkOf<kAxes, kElements, 1, 1, kHasShortVectors>::Site {
    bool is_first;  // turn of the block's loop over rows
    int parity;     // of that turn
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
    site.is_first = turn.first < turn.step, site.parity = turn.parity;
    site.at[kRank - 1] = column < space.columns ? column : 0, row = min(row, space.rows - 1);
#pragma unroll
    for (int axis = kRank - 2; axis > 0; --axis) row = space.along[axis].divide(row, site.at[axis]);
    site.at[0] = row;
    return site;
  }

  template <int kPhase, class Each> CUTLASS_OPS_DEVICE static void take(Each& operand, int i, Site const& site) {
    if constexpr (__is_base_of(Reducing, Each)) operand.template take<kPhase>(i, site);
    else if constexpr (kPhase == kLast) operand.store(site);
  }

  template <class Each, class Action> CUTLASS_OPS_DEVICE static void if_reducing(Each& operand, Action action) {
    if constexpr (__is_base_of(Reducing, Each)) action(operand);
  }

  template <class Each> CUTLASS_OPS_DEVICE static void reload(Each& operand, int i, Site const& site) {
    if constexpr (__is_base_of(Shared, Each)) operand.load(i, site);
  }

  template <class Each> CUTLASS_OPS_DEVICE static void request_one(Each& operand, int i, Site const& site) {
    if constexpr (__is_base_of(Early, Each)) operand.request(i, site);
  }

  template <class... Operands> CUTLASS_OPS_DEVICE static void request(Rows<kRank> const& space, Turn turn, int ahead, Operands&... operands) {
    turn.first += ahead * turn.step, turn.parity ^= ahead & 1;
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) (request_one(operands, i, locate(space, turn, turn.start, i)), ...);
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  template <int kPhase, class Formula, class... Operands>
  CUTLASS_OPS_DEVICE static void phases(Rows<kRank> const& space, Turn const& turn, Formula formula, Operands&... operands) {
#pragma unroll 1
    for (int64_t start = turn.start;; start += kSpan) {
      if constexpr (kStreams || kPhase == 0) {
        if constexpr (kLoadsEarly) asm volatile("cp.async.wait_group 1;" ::: "memory");
#pragma unroll
        for (int i = 0; i < kUnroll; ++i) (operands.load(i, locate(space, turn, start, i)), ...);
        if constexpr (kLoadsEarly) request(space, turn, 2, operands...);
      } else if constexpr (!kLoadsEarly) {
#pragma unroll
        for (int i = 0; i < kVectors; ++i) (reload(operands, i, locate(space, turn, start, i)), ...);
      }
#pragma unroll
      for (int i = 0; i < kUnroll; ++i) {
#pragma unroll
        for (int j = 0; j < kVector; ++j) formula(operands.at(i, j)...);
        if (Site site = locate(space, turn, start, i); site.count > 0) (take<kPhase>(operands, i, site), ...);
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
    if constexpr (kLoadsEarly) request(space, turn, 0, operands...), request(space, turn, 1, operands...);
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

template <class Walk, class Base> struct Once : Base, Shared {
  CUTLASS_OPS_DEVICE void load(int i, typename Walk::Site const& site) {
    if (i < Walk::kVectors && (Walk::kStreams || site.is_first)) Base::load(i, site);
  }
  CUTLASS_OPS_DEVICE auto at(int i, int j) const { return Base::at(i % Walk::kVectors, j); }
};

// A matrix comes through shared memory, so that the loads in flight take no registers. A thread reads only its own.
template <class Walk, int kOffset, class Base> struct Staged : Base, Early {
  using Word = typename Base::Word;

  CUTLASS_OPS_DEVICE static Word* slot(int i, int parity) {
    return reinterpret_cast<Word*>(shared_memory() + kOffset) + (parity * Walk::kUnroll + i) * (Walk::kTeams * Walk::kTeam) + threadIdx.x;
  }
  CUTLASS_OPS_DEVICE void request(int i, typename Walk::Site const& site) {
    unsigned target = __cvta_generic_to_shared(slot(i, site.parity)), bytes = site.count * (sizeof(Word) / Walk::kVector);
    auto source = __cvta_generic_to_global(this->address(site));
    if constexpr (sizeof(Word) == 16) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(bytes) : "memory");
    } else {
      asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(target), "l"(source), "n"(sizeof(Word)), "r"(bytes) : "memory");
    }
  }
  CUTLASS_OPS_DEVICE void load(int i, typename Walk::Site const& site) { this->packs[i].word = *slot(i, site.parity); }
};

// A value for each row waits in registers.
template <class Walk, class Base> struct Queued : Base, Early {
  Pack<typename Base::Type, 1> next[Walk::kAtOnce], last[Walk::kAtOnce];

  CUTLASS_OPS_DEVICE void request(int i, typename Walk::Site const& site) {
    if (int row = i / Walk::kVectors; i % Walk::kVectors == 0) next[row] = last[row], last[row].elements[0] = *this->address(site);
  }
  CUTLASS_OPS_DEVICE void load(int i, typename Walk::Site const&) { this->packs[i].elements[0] = next[i / Walk::kVectors].elements[0]; }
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
  CUTLASS_OPS_DEVICE static auto& shared(Turn const& turn, int row) {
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

  template <int kNow> CUTLASS_OPS_DEVICE void take(int i, typename Walk::Site const& site) {
    if constexpr (kNow == kPhase) {
#pragma unroll
      for (int j = 1; j < Walk::kVector; ++j) terms[j] = site.is_whole() || j < site.count ? terms[j] : Op::template identity<Partial>();
      totals.values[i / Walk::kVectors] = Op::combine(totals.values[i / Walk::kVectors], combined<Op>(terms));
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
      totals.values[row] = combined<Op>(shared(turn, row));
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

  CUTLASS_OPS_DEVICE Partial& at(int, int j) { return terms[j]; }
  CUTLASS_OPS_DEVICE void start() {
#pragma unroll
    for (int i = 0; i < Walk::kVectors * kVector; ++i) sums[i / kVector][i % kVector] = Op::template identity<Partial>();
  }

  template <int kNow> CUTLASS_OPS_DEVICE void take(int i, typename Walk::Site const&) {
#pragma unroll
    for (int j = 0; j < (kNow == Walk::kLast ? kVector : 0); ++j) sums[i % Walk::kVectors][j] = Op::combine(sums[i % Walk::kVectors][j], terms[j]);
  }

  CUTLASS_OPS_DEVICE void end(typename Walk::Turn const& turn, Rows<Walk::kRank> const& space) {
    Partial* values = exchange<Walk, Partial>();
#pragma unroll
    for (int v = 0; v < Walk::kVectors; ++v) {
      __syncthreads();
#pragma unroll
      for (int j = 0; j < kVector; ++j) values[threadIdx.x * kVector + j] = sums[v][j];
      __syncthreads();
      for (int place = threadIdx.x; place < kWidth; place += Walk::kTeams * Walk::kTeam) {
        Partial value = values[place];
#pragma unroll
        for (int team = 1; team < Walk::kTeams; ++team) value = Op::combine(value, values[team * kWidth + place]);
        int64_t column = turn.start + v * kWidth + place;
        if (column < space.columns) tensor.data[turn.group * tensor.strides[0] + column * tensor.strides[Walk::kRank - 1]] = stored<Element>(value);
      }
    }
  }
};

}  // namespace cutlass_ops::rows
