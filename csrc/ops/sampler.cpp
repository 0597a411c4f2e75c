#include "ops/sampler.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

namespace tailrace {
namespace {

constexpr float INF = std::numeric_limits<float>::infinity();
// Only keeps 1 / temperature finite for any caller: the service decides what counts as greedy.
constexpr double GREEDY_BELOW = 1e-6;
// Penalties and temperatures are clamped to this, so that no logit overflows into a NaN.
constexpr double LARGEST = 1e30;

struct Candidate {
  float logit;
  int32_t id;
};

constexpr auto likelier = [](Candidate a, Candidate b) {
  return a.logit > b.logit || (a.logit == b.logit && a.id < b.id);
};

// SplitMix64's output function.
uint64_t mix(uint64_t bits) {
  bits += 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

// In [0, 1). A pure function of its arguments, so a draw cannot depend on any other draw.
double uniform_draw(uint64_t seed, uint32_t choice, uint32_t position) {
  return (mix(mix(mix(seed) ^ choice) ^ position) >> 11) * 0x1p-53;
}

// One row's work, in one thread's scratch memory.
class Row {
 public:
  Row(const Kernels& kernels, const float* logits, int vocabulary, Scratch& scratch)
      : kernels_(kernels), raw_(logits), size_(vocabulary) {
    static_assert(sizeof(Candidate) == 2 * sizeof(float));
    edited_ = scratch.get<float>(size_t(4) * size_);
    weights_ = edited_ + size_;
    candidates_ = reinterpret_cast<Candidate*>(weights_ + size_);
    raw_top_ = kernels.maximum(logits, size_);
  }

  bool is_finite() const { return std::isfinite(raw_top_); }

  // `history` ends just before the token to draw.
  int32_t draw(const SamplingSettings& settings, std::span<const int32_t> history) {
    const float* logits = edit(settings, history);
    float top = logits == raw_ ? raw_top_ : kernels_.maximum(logits, size_);
    if (!std::isfinite(top)) return NO_TOKEN;
    if (settings.temperature < GREEDY_BELOW || settings.top_k == 1 || settings.top_p <= 0)
      return kernels_.find_at_least(logits, 0, size_, top);

    float scale = 1 / std::min(settings.temperature, LARGEST);
    double total = kernels_.exponentials(logits, size_, top, scale, weights_);
    double draw = uniform_draw(settings.seed, settings.choice, history.size());
    bool has_top_k = settings.top_k > 0 && settings.top_k < size_;
    if (!has_top_k && settings.top_p >= 1 && settings.min_p <= 0)
      return pick(size_, total * draw, [](int i) { return i; });

    int count;
    if (has_top_k) {
      count = select_likeliest(logits, settings.top_k);
      total = 0;
      for (int i = 0; i < count; i++) total += weights_[candidates_[i].id];
    } else {
      // Tokens below the second term together weigh less than top-p discards, so they can be skipped.
      count = select_heavier(logits, std::max(settings.min_p, (1 - settings.top_p) * total / size_));
      if (settings.top_p < 1) count = sort_nucleus(count, settings.top_p * total);
    }
    double kept_weight = 0, enough = settings.top_p < 1 ? settings.top_p * total : INF;
    int kept = 0;
    // The likeliest token has weight 1, so min-p is a plain floor.
    while (kept < count && kept_weight < enough && weights_[candidates_[kept].id] >= float(settings.min_p))
      kept_weight += weights_[candidates_[kept++].id];
    return pick(kept, kept_weight * draw, [&](int i) { return candidates_[i].id; });
  }

  void score(int32_t token, int alternatives, const SamplingJob& job, size_t row) {
    double log_total = std::log(kernels_.exponentials(raw_, size_, raw_top_, 1, nullptr));
    auto logprob = [&](int32_t id) { return float(double(raw_[id]) - raw_top_ - log_total); };
    job.logprobs[row] = logprob(token);
    job.ranks[row] = kernels_.count_above(raw_, size_, raw_[token]) + 1;
    int count = alternatives ? select_likeliest(raw_, std::min(alternatives, size_)) : 0;
    for (int i = 0; i < count; i++) {
      job.top_ids[row * job.top_width + i] = candidates_[i].id;
      job.top_logprobs[row * job.top_width + i] = logprob(candidates_[i].id);
    }
  }

 private:
  // The logits processors: logit bias, penalties, min_tokens, and then the grammar mask.
  const float* edit(const SamplingSettings& settings, std::span<const int32_t> history) {
    auto output = history.subspan(settings.prompt_length);
    bool too_early = output.size() < size_t(settings.min_tokens);
    bool counts_output = settings.presence_penalty != 0 || settings.frequency_penalty != 0;
    if (settings.logit_bias.empty() && settings.repetition_penalty == 1 && !counts_output && !too_early &&
        settings.allowed.empty())
      return raw_;

    std::copy_n(raw_, size_, edited_);
    auto set = [&](int32_t id, double logit) { edited_[id] = std::clamp(logit, -LARGEST, LARGEST); };
    for (auto [id, bias] : settings.logit_bias) set(id, double(edited_[id]) + bias);
    if (double penalty = settings.repetition_penalty; penalty != 1)
      for_each_distinct(history, [&](int32_t id, float) {
        set(id, edited_[id] > 0 ? edited_[id] / penalty : edited_[id] * penalty);
      });
    if (counts_output)
      for_each_distinct(output, [&](int32_t id, float count) {
        set(id, edited_[id] - settings.presence_penalty - settings.frequency_penalty * count);
      });
    if (too_early)
      for (int32_t id : settings.stop_tokens) edited_[id] = -INF;
    int words = ceil_div(size_, 32), masks = settings.allowed.size() / words;
    int mask = std::min(std::max(int(history.size()) - settings.first_masked, 0), masks - 1);
    for (int word = 0; masks && word < words; word++) {
      uint32_t banned = ~uint32_t(settings.allowed[mask * words + word]);
      float* logits = edited_ + 32 * word;
      int count = std::min(32, size_ - 32 * word);
      if (banned == ~0u) {
        std::fill_n(logits, count, -INF);
      } else {
        for (; banned && std::countr_zero(banned) < count; banned &= banned - 1)
          logits[std::countr_zero(banned)] = -INF;
      }
    }
    return edited_;
  }

  // Calls visit(id, occurrences), in time that follows the tokens and not the vocabulary.
  template <class Visit>
  void for_each_distinct(std::span<const int32_t> tokens, Visit visit) {
    float* counts = weights_;
    for (int32_t id : tokens) {
      require(id >= 0 && id < size_, "sampler: a token of the history is out of range");
      counts[id] = 0;
    }
    for (int32_t id : tokens) counts[id]++;
    for (int32_t id : tokens)
      if (counts[id]) visit(id, std::exchange(counts[id], 0));
  }

  // Leaves the `count` likeliest in `candidates_`, in order.
  int select_likeliest(const float* logits, int count) {
    int held = 0, room = std::min(size_, 2 * count + 32);
    float floor = -INF;
    for (int id = 0; (id = kernels_.find_at_least(logits, id, size_, floor)) < size_; id++) {
      candidates_[held++] = {logits[id], id};
      if (held == room) {
        std::nth_element(candidates_, candidates_ + count - 1, candidates_ + held, likelier);
        held = count;
        floor = candidates_[count - 1].logit;
      }
    }
    std::sort(candidates_, candidates_ + held, likelier);
    return std::min(held, count);
  }

  int select_heavier(const float* logits, float floor) {
    int count = 0;
    for (int id = 0; id < size_; id++) {
      candidates_[count] = {logits[id], id};
      count += weights_[id] >= std::min(floor, 1.f);
    }
    return count;
  }

  // Sorts only as many of the likeliest candidates as it takes to reach `weight`; returns how many.
  int sort_nucleus(int count, double weight) {
    int sorted = 0;
    while (sorted < count && weight > 0) {
      int end = std::min(count, 4 * sorted + 64);
      std::nth_element(candidates_ + sorted, candidates_ + end - 1, candidates_ + count, likelier);
      std::sort(candidates_ + sorted, candidates_ + end, likelier);
      for (; sorted < end; sorted++) weight -= weights_[candidates_[sorted].id];
    }
    return sorted;
  }

  // The token at which the running weight passes `target`.
  template <class IdAt>
  int32_t pick(int count, double target, IdAt id_at) const {
    int32_t last = NO_TOKEN;  // stands in if rounding leaves the target unreached
    for (int i = 0; i < count && target >= 0; i++) {
      float weight = weights_[id_at(i)];
      if (weight > 0) last = id_at(i);
      target -= weight;
    }
    return last;
  }

  const Kernels& kernels_;
  const float* raw_;
  const int size_;
  float raw_top_;
  float *edited_, *weights_;
  Candidate* candidates_;
};

}  // namespace

void Sampler::configure(int slot, SamplingSettings settings) {
  require(slot >= 0 && slot < slots() && settings.prompt_length >= 0, "sampler: the slot is out of range");
  auto check = [&](int32_t id) {
    require(id >= 0 && id < vocabulary_, "sampler: a token id is out of range");
  };
  for (auto [id, bias] : settings.logit_bias) check(id);
  for (int32_t id : settings.stop_tokens) check(id);
  settings_[slot] = std::move(settings);
}

void Sampler::restrict(int slot, std::span<const int32_t> allowed, int first_position) {
  require(slot >= 0 && slot < slots(), "sampler: the slot is out of range");
  require(!allowed.empty() && allowed.size() % ceil_div(vocabulary_, 32) == 0,
          "sampler: a mask has one bit for each token");
  settings_[slot].allowed.assign(allowed.begin(), allowed.end());
  settings_[slot].first_masked = first_position;
}

void Sampler::run(const SamplingJob& job) const {
  require(job.logits.columns == vocabulary_, "sampler: the logits are not as wide as the vocabulary");
  require(job.slots.size() == job.positions.size() && job.slots.size() <= size_t(job.logits.rows),
          "sampler: each row needs logits, a slot and a position");
  ThreadPool::Turn turn(*device_.pool);
  device_.pool->run(job.slots.size(), [&](int index, Scratch& scratch) {
    int slot = job.slots[index], position = job.positions[index];
    require(slot >= 0 && slot < slots() && position >= 0 && position < job.history_width,
            "sampler: a slot or a position is out of range");
    const SamplingSettings& settings = settings_[slot];
    int32_t* history = job.history + size_t(slot) * job.history_width;
    bool in_prompt = position < settings.prompt_length;
    int alternatives = in_prompt ? settings.prompt_logprobs : settings.logprobs;
    require(alternatives <= job.top_width, "sampler: no room for the alternatives");

    Row row(*device_.kernels, job.logits.row(index), vocabulary_, scratch);
    int32_t token = NO_TOKEN;
    if (row.is_finite())
      token = in_prompt ? history[position] : row.draw(settings, {history, size_t(position)});
    job.tokens[index] = token;
    if (token == NO_TOKEN) return;
    require(token >= 0 && token < vocabulary_, "sampler: a token of the prompt is out of range");
    if (alternatives >= 0) row.score(token, alternatives, job, index);
  });
  // The history is written last, since a sequence's later rows read the draft token at this position.
  for (size_t i = 0; i < job.slots.size(); i++)
    if (job.tokens[i] != NO_TOKEN)
      job.history[size_t(job.slots[i]) * job.history_width + job.positions[i]] = job.tokens[i];
}

}  // namespace tailrace
