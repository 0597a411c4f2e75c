// What a weight format is asked to do. A format is a struct that has:
//   TILE_ROWS, streams(rows)        the most rows of a tile, and the most panels beside them
//   GROUP_BYTES, ACTIVATION_BYTES   the size of one group of a panel, and of a row
//   PREFETCHES                      the requests that it makes for each group
//   pack_weights, unpack_channel    into and out of a panel
//   Inputs                          has pack_group for one group of a row of activations, or pack_run for RUN
//   multiply<ROWS>(tile)
// It may also name a format `Expanded` that gives the same bits faster, with expand(run, out) for
// RUN groups, and EXPANDS_FROM_ROWS. It then needs `multiply` only for fewer rows than that.
// With PIECE_GROUPS, many rows go through so many groups at a time, which then stay in the cache.
// ExpandedInputs, if there is one, packs the activations for it, in as many bytes.
// An Expanded format with LEAST_ROWS never meets a shorter tile.
#pragma once

#include "kernels/kernels.h"
#include "simd/simd.h"

namespace tailrace::TAILRACE_ISA {

constexpr int PANEL = 2 * LANES;
constexpr int MAX_STREAMS = 4;
// How far ahead weights are fetched, over all streams. Processors with AVX-512 have the larger L2 caches and
// the longer memory latency, so they fetch further ahead, and only into L2.
constexpr int PREFETCH_BYTES = LANES == 16 ? 8192 : 2048, PREFETCH_LOCALITY = LANES == 16 ? 2 : 3;

ALWAYS_INLINE void prefetch(const uint8_t* weights) { __builtin_prefetch(weights, 0, PREFETCH_LOCALITY); }

struct Prefetcher {
  const uint8_t* next;
  ptrdiff_t step;

  // Makes this step's share of `count` requests. A burst of them gets a fifth less bandwidth on Zen 3.
  ALWAYS_INLINE void spread(int count, int index, int steps) {
    request(ceil_div(count * (index + 1), steps) - ceil_div(count * index, steps), 1, 0);
  }

  ALWAYS_INLINE void request(int count, int panels, size_t panel_stride) {
    UNROLL for (int i = 0; i < count; i++, next += step) {
      UNROLL for (int panel = 0; panel < panels; panel++) prefetch(next + panel * panel_stride);
    }
  }
};

// sums[panel * ROWS + row] += x[row] times the panel, over `groups` groups.
struct Tile {
  const uint8_t* weights;
  size_t panel_stride;
  int panels;
  int groups;
  const uint8_t* x;
  Prefetcher prefetcher;
  Floats (*sums)[2];

  // Where each of COUNT panels starts in `weights`. If there are fewer, the last is repeated, so that a
  // kernel can multiply a fixed number side by side and drop those sums.
  template <int COUNT>
  ALWAYS_INLINE void find_panels(size_t (&starts)[COUNT]) const {
    UNROLL for (int panel = 0; panel < COUNT; panel++) starts[panel] =
        smaller(panel, panels - 1) * panel_stride;
  }
};

}  // namespace tailrace::TAILRACE_ISA
