// Turns rows of logits into tokens and log-probabilities.
#pragma once

#include <span>
#include <utility>
#include <vector>

#include "runtime/device.h"

namespace tailrace {

constexpr int32_t NO_TOKEN = -1;

struct SamplingSettings {
  double temperature = 0;
  int top_k = 0;
  double top_p = 1, min_p = 0;
  double repetition_penalty = 1, presence_penalty = 0, frequency_penalty = 0;
  std::vector<std::pair<int32_t, float>> logit_bias;
  uint64_t seed = 0;
  uint32_t choice = 0;
  int prompt_length = 0;
  int min_tokens = 0;
  std::vector<int32_t> stop_tokens;
  int logprobs = -1, prompt_logprobs = -1;  // alternatives to report; below 0, no scores at all
  std::vector<int32_t> allowed = {};        // masks of a bit for each token; empty allows all
  int first_masked = 0;  // the position of the first mask. The last holds for all later ones
};

// Row i of the logits predicts position positions[i] of slot slots[i]. Inside the prompt that token
// is known, and is only scored. Past the prompt it is drawn, and written to `history`.
struct SamplingJob {
  Tensor logits;
  std::span<const int32_t> slots, positions;
  int32_t* history;  // [slot][position]
  int history_width;

  int32_t* tokens;  // NO_TOKEN where the logits are not finite
  float* logprobs;
  int32_t* ranks;
  int32_t* top_ids;  // [row][top_width]
  float* top_logprobs;
  int top_width;
};

class Sampler {
 public:
  Sampler(Device device, int slots, int vocabulary)
      : device_(std::move(device)), vocabulary_(vocabulary), settings_(slots) {}

  int slots() const { return settings_.size(); }
  void configure(int slot, SamplingSettings settings);
  void restrict(int slot, std::span<const int32_t> allowed, int first_position = 0);
  void run(const SamplingJob& job) const;

 private:
  Device device_;
  int vocabulary_;
  std::vector<SamplingSettings> settings_;
};

}  // namespace tailrace
