// Kernels that work on one row of activations.
#pragma once

#include "simd/simd.h"

namespace tailrace::TAILRACE_ISA {

inline float inverse_rms(const float* x, int count, float epsilon) {
  Floats squares{};
  for (int i = 0; i < count; i += LANES) {
    Floats values = load_first(x + i, count - i);
    squares = fma(values, values, squares);
  }
  return 1 / __builtin_sqrtf(sum_of(squares) / count + epsilon);
}

inline void rms_norm(const float* x, const float* weight, float epsilon, int count, float* y) {
  float scale = inverse_rms(x, count, epsilon);
  for (int i = 0; i < count; i += LANES)
    store_first(y + i, load_first(x + i, count - i) * scale * load_first(weight + i, count - i), count - i);
}

inline void add(const float* a, const float* b, int count, float* y) {
  for (int i = 0; i < count; i += LANES)
    store_first(y + i, load_first(a + i, count - i) + load_first(b + i, count - i), count - i);
}

inline void rope(const float* x, const float* angles, int head_dim, float* y) {
  int half = head_dim / 2;
  for (int i = 0; i < half; i += LANES) {
    int left = half - i;
    Floats first = load_first(x + i, left), second = load_first(x + half + i, left);
    Floats cosine = load_first(angles + i, left), sine = load_first(angles + half + i, left);
    store_first(y + i, first * cosine - second * sine, left);
    store_first(y + half + i, second * cosine + first * sine, left);
  }
}

}  // namespace tailrace::TAILRACE_ISA
