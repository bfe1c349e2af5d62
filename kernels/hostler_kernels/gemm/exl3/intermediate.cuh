// SPDX-License-Identifier: Apache-2.0
// What lies between an expert's products, for one segment of one assignment. SIZE is a slice's intermediate size.
//   sums [2, SLICES, SPLITS, assignments, padded SIZE]    scales [experts, SLICES, SIZE]
//   biases [experts, 2, SLICES, SIZE]    out [SLICES, assignments, padded SIZE]
#pragma once
#include <gemm/activation.cuh>
#include <gemm/exl3/hadamard.cuh>

struct Intermediate {
  int expert, slice, column;
  Segment gate_factors, up_factors, down_factors;

  // It takes the output scales of gate and up, and the input scales of down.
  INLINE Intermediate(int expert, int slice, int column, const Half* gate, const Half* up, const Half* down)
      : expert(expert), slice(slice), column(column), gate_factors(load(gate)), up_factors(load(up)),
        down_factors(load(down)) {}

  INLINE Segment load(const Half* scales) const { return Segment::load<SIZE>(scales, expert * SLICES + slice, column); }

  // Transforms the gate and up sums back, activates them, and transforms the result for the down projection.
  template <int SPLITS> INLINE void write(const float* sums, const Input* biases, Half* out, int assignments, i64 row) const {
    const Segment gate_sums = Segment::sum_splits<SIZE, SPLITS>(sums, slice, assignments, row, column);
    const Segment up_sums = Segment::sum_splits<SIZE, SPLITS>(sums, SLICES + slice, assignments, row, column);
    Segment gates = gate_sums.hadamard() * gate_factors;
    Segment ups = up_sums.hadamard() * up_factors;
    if (HAS_BIAS) {
      gates.add(Segment::load<SIZE>(biases, 2 * expert * SLICES + slice, column), 1);
      ups.add(Segment::load<SIZE>(biases, (2 * expert + 1) * SLICES + slice, column), 1);
    }
    Segment result = down_factors;
#pragma unroll
    for (int i = 0; i < 4; ++i) result.values[i] *= activate(gates.values[i], ups.values[i]);
    result.hadamard().store<padded(SIZE)>(out, i64(slice) * assignments + row, column);
  }
};
