// Kernels that work on one row of activations.
#pragma once

#include "kernels/kernels.h"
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

inline void layer_norm(const float* x, const float* weight, const float* bias, float epsilon, int count,
                       float* y) {
  // Four independent accumulators hide the latency of the additions.
  auto mean_of = [&](float fill, auto term) INLINED {
    Floats sums[4] = {};
    int i = 0;
    for (; i + 4 * LANES <= count; i += 4 * LANES) {
      UNROLL for (int v = 0; v < 4; v++) sums[v] += term(load(x + i + v * LANES));
    }
    for (; i < count; i += LANES) sums[0] += term(load_first(x + i, count - i, fill));
    return sum_of((sums[0] + sums[1]) + (sums[2] + sums[3])) / count;
  };
  float mean = mean_of(0, [](Floats values) { return values; });
  float variance = mean_of(mean, [=](Floats values) { return (values - mean) * (values - mean); });
  float scale = 1 / __builtin_sqrtf(variance + epsilon);
  for (int i = 0; i < count; i += LANES) {
    int left = count - i;
    Floats normed = (load_first(x + i, left) - mean) * scale;
    store_first(y + i, fma(normed, load_first(weight + i, left), load_first(bias + i, left)), left);
  }
}

inline void gelu_row(const float* x, int count, float* y) {
  for (int i = 0; i < count; i += LANES) {
    Floats values[] = {load_first(x + i, count - i)};
    gelu(values);
    store_first(y + i, values[0], count - i);
  }
}

ALWAYS_INLINE Floats sigmoid(Floats x) {
  Floats small[] = {Floats(Words(x) | 0x80000000u)};
  exp_negative(small);
  return (x < 0.f ? small[0] : splat(1.f)) / (small[0] + 1.f);
}

// cap * tanh(x / cap).
ALWAYS_INLINE Floats soft_cap(Floats x, float cap) {
  Floats small[] = {Floats(Words(x) | 0x80000000u) * (2 / cap)};
  exp_negative(small);
  return Floats(Words((1.f - small[0]) / (1.f + small[0]) * cap) | (Words(x) & 0x80000000u));
}

inline void gated(const float* x, const float* by, Activation activation, float cap, int count, float* y) {
  auto apply = [&](auto function) INLINED {
    for (int i = 0, left = count; left > 0; i += LANES, left -= LANES) {
      Floats values = function(load_first(by + i, left));
      store_first(y + i, x ? load_first(x + i, left) * values : values, left);
    }
  };
  switch (activation) {
    case Activation::sigmoid:
      return apply([](Floats v) INLINED { return sigmoid(v); });
    case Activation::silu:
      return apply([](Floats v) INLINED { return sigmoid(v) * v; });
    case Activation::gelu:
      return apply([](Floats v) INLINED {
        Floats values[] = {v};
        gelu(values);
        return values[0];
      });
    case Activation::gelu_tanh:  // (1 + tanh(t)) / 2 is sigmoid(2t), and the slope is 2 * sqrt(2 / pi).
      return apply([](Floats v)
                       INLINED { return sigmoid(v * fma(v * 0.0713548163f, v, splat(1.59576912f))) * v; });
    case Activation::relu2:
      return apply([](Floats v) INLINED { return v < 0.f ? Floats{} : v * v; });
    case Activation::tanh:
      return apply([=](Floats v) INLINED { return soft_cap(v, cap); });
  }
}

inline float dot(const float* a, const float* b, int count) {
  Floats sums{};
  for (int i = 0; i < count; i += LANES)
    sums = fma(load_first(a + i, count - i), load_first(b + i, count - i), sums);
  return sum_of(sums);
}

inline void add_scaled(const float* x, float factor, int count, float* sum) {
  for (int i = 0, left = count; left > 0; i += LANES, left -= LANES)
    store_first(sum + i, fma(load_first(x + i, left), splat(factor), load_first(sum + i, left)), left);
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
