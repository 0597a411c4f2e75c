// Finds the sequences of a step whose first KV blocks are the same, so that attention can read those once.
#pragma once

#include <algorithm>
#include <vector>

#include "kernels/kernels.h"

namespace tailrace::ops {

// A run of tokens, with its query rows for one KV head, and the whole spans that come before it.
struct PrefixReader {
  int run, rows;
  const int32_t* blocks;
  int spans;

  const int32_t* end() const { return blocks + spans * (SPAN / BLOCK); }

  int spans_shared_with(const PrefixReader& other) const {
    return (std::mismatch(blocks, end(), other.blocks, other.end()).first - blocks) / (SPAN / BLOCK);
  }
};

struct SharedPrefix {
  std::vector<int> runs;  // two or more
  int spans;
};

// Each reader joins one prefix at most, and a prefix has at most `most_rows`.
inline std::vector<SharedPrefix> shared_prefixes(std::vector<PrefixReader> readers, int most_rows) {
  // This makes neighbours of the readers that share most.
  std::ranges::sort(readers, [](const PrefixReader& a, const PrefixReader& b) {
    return std::lexicographical_compare(a.blocks, a.end(), b.blocks, b.end());
  });
  std::vector<SharedPrefix> prefixes;
  for (size_t first = 0, end; first < readers.size(); first = end) {
    int spans = readers[first].spans, rows = readers[first].rows;
    for (end = first + 1; end < readers.size() && (rows += readers[end].rows) <= most_rows; end++) {
      const int common = std::min(spans, readers[end].spans_shared_with(readers[first])), count = end - first;
      // A reader joins if that saves more reads, unless it saves more by starting the next prefix.
      const int saved = common * count - spans * (count - 1);
      if (saved <= 0 ||
          (end + 1 < readers.size() && readers[end].spans_shared_with(readers[end + 1]) > common + saved))
        break;
      spans = common;
    }
    if (end == first + 1) continue;
    SharedPrefix& prefix = prefixes.emplace_back(SharedPrefix{.spans = spans});
    for (size_t i = first; i < end; i++) prefix.runs.push_back(readers[i].run);
  }
  return prefixes;
}

}  // namespace tailrace::ops
