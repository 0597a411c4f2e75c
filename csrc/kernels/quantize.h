// Quantizes weights to Q4_K, Q6_K or IQ4_XS at load. Each lane searches for one part's scale.
#pragma once

#include "simd/simd.h"

namespace tailrace::TAILRACE_ISA {

template <Format FORMAT>
class RunQuantizer {
 public:
  // `values` are the weights of one run, all finite. Returns false if float16 cannot hold their scale.
  static bool quantize(const float* values, CodedGroup* groups) {
    RunQuantizer parts[VECTORS];
    Line lines[VECTORS];
    for (int v = 0; v < VECTORS; v++) lines[v] = parts[v].read(values, v).best_line();
    // The run's own scale and offset are those that take the largest part's to the last step.
    float top = 0, lowest = 0;
    for (int i = 0; i < PARTS; i++) {
      const Line& line = lines[i / LANES];
      if (__builtin_fabsf(line.scale[i % LANES]) > __builtin_fabsf(top)) top = line.scale[i % LANES];
      if (line.offset[i % LANES] < lowest) lowest = line.offset[i % LANES];
    }
    const Half scale = to_half(top / (HAS_OFFSET ? MOST_STEP : LEAST_STEP)),
               offset = to_half(lowest / MOST_STEP);
    if (!(__builtin_fabsf(to_float(scale)) + __builtin_fabsf(to_float(offset)) < INF)) return false;
    for (int group = 0; group < CODING.run; group++) groups[group] = {.scale = scale, .offset = offset};
    for (int v = 0; v < VECTORS; v++) parts[v].write(lines[v], to_float(scale), to_float(offset), v, groups);
    return true;
  }

 private:
  static constexpr Coding CODING = coding_of(FORMAT);
  static constexpr bool HAS_OFFSET = CODING.has_offset, HAS_TABLE = FORMAT == Format::iq4_xs;
  static constexpr int WIDTH = GROUP / CODING.parts, PARTS = CODING.run * CODING.parts;
  static constexpr int VECTORS = ceil_div(PARTS, LANES);
  static constexpr float LEAST = HAS_TABLE ? IQ4_NL_VALUES[0] : -CODING.zero;
  static constexpr float MOST = HAS_TABLE ? IQ4_NL_VALUES[15] : (1 << CODING.bits) - 1 - CODING.zero;
  static constexpr int LEAST_STEP = HAS_OFFSET ? 0 : HAS_TABLE ? -32 : -128;
  static constexpr int MOST_STEP = HAS_OFFSET ? 63 : -LEAST_STEP - 1;

  // weight = scale * level + offset, where a level is what a code stands for.
  struct Line {
    Floats scale{}, offset{};
  };

  // The sums over a part that give any line's squared error for one choice of levels.
  struct Moments {
    Floats level{}, square{}, product{};
  };

  static ALWAYS_INLINE Floats inverse(Floats x) {
    return Floats(Words(x) & 0x7fffffffu) > 1e-30f ? 1 / x : Floats{};
  }

  static ALWAYS_INLINE Floats whole(Floats x, float least, float most) {
    return min(splat(most), max(splat(least), x)) + ROUNDER - ROUNDER;
  }

  static ALWAYS_INLINE Floats nearest_level(Floats x) {
    if (!HAS_TABLE) return whole(x, LEAST, MOST);
    Floats level = splat(LEAST);
    UNROLL for (int i = 1; i < 16; i++) level =
        x > (IQ4_NL_VALUES[i - 1] + IQ4_NL_VALUES[i]) / 2.f ? splat(IQ4_NL_VALUES[i]) : level;
    return level;
  }

  RunQuantizer& read(const float* values, int vector) {
    Floats squares{};
    for (int i = 0; i < WIDTH; i++) {
      for (int lane = 0; lane < LANES; lane++)
        x_[i][lane] = values[(vector * LANES + lane) % PARTS * WIDTH + i];
      squares += x_[i] * x_[i];
    }
    // Large weights matter more than their squared error alone would say.
    for (int i = 0; i < WIDTH; i++) {
      importance_[i] = LEAST_IMPORTANCE + x_[i] * x_[i] * inverse(squares / float(WIDTH));
      total_ += importance_[i], weighted_ += importance_[i] * x_[i];
    }
    return *this;
  }

  Moments moments_of(Line line) const {
    const Floats factor = inverse(line.scale);
    Moments sums;
    for (int i = 0; i < WIDTH; i++) {
      const Floats level = nearest_level((x_[i] - line.offset) * factor), weighted = importance_[i] * level;
      sums.level += weighted, sums.square += weighted * level, sums.product += weighted * x_[i];
    }
    return sums;
  }

  // Less the weights' own squares, which are the same for every line.
  Floats error_of(Line line, const Moments& sums) const {
    return line.scale * (line.scale * sums.square + 2 * (line.offset * sums.level - sums.product)) +
           line.offset * (line.offset * total_ - 2 * weighted_);
  }

  // By least squares. An offset is never positive.
  Line fitted(const Moments& sums) const {
    Line line;
    if (HAS_OFFSET) {
      const Floats determinant = total_ * sums.square - sums.level * sums.level;
      const Floats offset = (sums.square * weighted_ - sums.level * sums.product) * inverse(determinant);
      line.offset = min(Floats{}, determinant > 1e-4f * total_ * sums.square ? offset : weighted_ / total_);
    }
    line.scale = (sums.product - line.offset * sums.level) * inverse(sums.square);
    return line;
  }

  // Tries lines that put the extreme weights a little inside or outside the extreme levels.
  Line best_line() const {
    Floats low{}, high = x_[0], least_error = splat(INF);
    for (Floats x : x_) low = min(low, x), high = max(high, x);
    const Floats top = high > -low ? high : low;
    Line best;
    auto consider = [&](Line guess) {
      const Moments sums = moments_of(guess);
      const Line line = fitted(sums);
      const Floats error = error_of(line, sums);
      best = {error < least_error ? line.scale : best.scale, error < least_error ? line.offset : best.offset};
      least_error = min(least_error, error);
    };
    for (int i = -6; i <= 6; i++) {
      if (HAS_OFFSET) {
        const Floats scale = (high - low) / (MOST + 0.2f * i);
        consider({scale, low}), consider({scale, high - MOST * scale});
      } else if (HAS_TABLE) {
        consider({top / (LEAST + 3 * i)}), consider({top / (MOST + 3 * i)});
      } else {
        consider({top / (LEAST + 0.3f * i + 0.9f)});
      }
    }
    consider(best);
    return best;
  }

  // Takes the best of the steps around the line's.
  void write(Line line, float scale, float offset, int vector, CodedGroup* groups) const {
    const Line nearest{line.scale * inverse(splat(scale)), line.offset * inverse(splat(offset))};
    Floats least_error = splat(INF);
    Line steps;
    for (float more = -1; more <= 1; more++) {
      for (float lower = -HAS_OFFSET; lower <= HAS_OFFSET; lower++) {
        const Line own{whole(nearest.scale + more, LEAST_STEP, MOST_STEP),
                       whole(nearest.offset + lower, 0, MOST_STEP)};
        line = {own.scale * scale, own.offset * offset};
        const Floats error = error_of(line, moments_of(line));
        steps = {error < least_error ? own.scale : steps.scale,
                 error < least_error ? own.offset : steps.offset};
        least_error = min(least_error, error);
      }
    }
    const Floats factor = inverse(steps.scale * scale);
    Ints codes[WIDTH];
    for (int i = 0; i < WIDTH; i++) {
      const Floats level = nearest_level((x_[i] - steps.offset * offset) * factor);
      codes[i] = HAS_TABLE ? Ints{} : __builtin_convertvector(level - LEAST, Ints);
      UNROLL for (int code = 0; HAS_TABLE && code < 15; code++) codes[i] -=
          level > splat(IQ4_NL_VALUES[code]);
    }
    for (int lane = 0, part = vector * LANES; lane < LANES && part < PARTS; lane++, part++) {
      CodedGroup& group = groups[part / CODING.parts];
      group.steps[part % CODING.parts] = steps.scale[lane];
      if (HAS_OFFSET) group.steps[1] = steps.offset[lane];
      for (int i = 0; i < WIDTH; i++) group.codes[part % CODING.parts * WIDTH + i] = codes[i][lane];
    }
  }

  static constexpr float LEAST_IMPORTANCE = 2;  // that of a zero. A weight of the part's RMS size has 1 more
  Floats x_[WIDTH], importance_[WIDTH], total_{}, weighted_{};
};

inline bool quantize_run(Format format, const float* values, CodedGroup* groups) {
  return (format == Format::q4_k   ? RunQuantizer<Format::q4_k>::quantize
          : format == Format::q6_k ? RunQuantizer<Format::q6_k>::quantize
                                   : RunQuantizer<Format::iq4_xs>::quantize)(values, groups);
}

}  // namespace tailrace::TAILRACE_ISA
