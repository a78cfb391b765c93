// A mixture of experts. A step's rows are sorted by expert, so that each expert's weights are read once.
#pragma once

#include <limits>
#include <numeric>
#include <utility>

#include "feed_forward.h"

namespace tokenwire {

struct Choice {
  int expert;
  float weight;
  int row;  // among the sorted rows
};

// The index of the greatest score. With NaN among them it is still an index.
inline int best_of(const float* scores, int count) { return int(std::max_element(scores, scores + count) - scores); }

// Chooses one row's experts. `scores` comes as the router's logits, and `ranks` is scratch of the same size.
inline void route(const RouterSpec& spec, float* scores, float* ranks, Choice* choices) {
  constexpr float kOut = -std::numeric_limits<float>::infinity();
  const int count = spec.experts;
  const float peak = scores[best_of(scores, count)];
  for (int i = 0; i < count; i += kLanes) {
    const Vec logits = load(scores + i);
    store(scores + i, spec.sigmoid ? activate(Activation::kSigmoid, logits) : exp(logits - peak));
  }
  if (!spec.sigmoid) scale_row(scores, count, 1 / std::accumulate(scores, scores + count, 0.0f));
  for (int i = 0; i < count; ++i) ranks[i] = scores[i] + (spec.bias ? spec.bias[i] : 0);

  if (spec.top_groups < spec.groups) {
    // A group counts as its two best experts. The worst groups are dropped one by one.
    const int size = count / spec.groups;
    for (int dropped = spec.top_groups; dropped < spec.groups; ++dropped) {
      float* worst = ranks;
      float worst_sum = -kOut;
      for (float* group = ranks; group < ranks + count; group += size) {
        float first = kOut, second = kOut;
        for (int i = 0; i < size; ++i) {
          second = std::max(second, std::min(first, group[i]));
          first = std::max(first, group[i]);
        }
        if (first != kOut && first + second <= worst_sum) worst = group, worst_sum = first + second;
      }
      std::fill_n(worst, size, kOut);
    }
  }

  float total = 1e-20f;
  for (int k = 0; k < spec.top_k; ++k) {
    const int expert = best_of(ranks, count);
    ranks[expert] = kOut;
    choices[k] = {expert, scores[expert], 0};
    total += scores[expert];
  }
  for (Choice& choice : std::span(choices, spec.top_k)) {
    choice.weight *= spec.normalize ? spec.scale / total : spec.scale;
    if (spec.expert_scales) choice.weight *= spec.expert_scales[choice.expert];
  }
}

class Experts {
 public:
  Experts(const Matrix* matrices, ThreadPool& pool) : pool_(pool), linears_(matrices, pool) {}

  // out = the weighted sum of each row's experts on x. It uses up the router's `logits`.
  // `step` has the rows' count and their adapters.
  void run(const ExpertsSpec& spec, Rows logits, Rows x, const Linears& step, int width, Rows out) {
    const int rows = step.rows(), top_k = spec.router.top_k, sorted_rows = rows * top_k;
    choices_.resize(sorted_rows);
    const Rows ranks = ranks_.shape(rows, spec.router.experts);
    for_rows(pool_, rows, [&](int row) { route(spec.router, logits[row], ranks[row], &choices_[row * top_k]); });
    sort_by_expert(spec.router.experts);
    linears_.set_groups(groups_, step.max_rank(), [&](int row) { return step.adapter(sources_[row] / top_k); });

    const Rows sorted = sorted_.shape(sorted_rows, width);
    const auto choices_of = [&](int row) { return std::span(choices_).subspan(row * top_k, top_k); };
    for_rows(pool_, rows, [&](int row) {
      for (const Choice& choice : choices_of(row)) std::copy_n(x[row], width, sorted[choice.row]);
    });
    linears_.project(project_gated(linears_, spec.routed, sorted, inner_), {{spec.routed.down, sorted}});
    // In the row's own order of choice, so that its neighbours change no bit.
    for_rows(pool_, rows, [&](int row) {
      for (int i = 0; i < width; i += kLanes) {
        Vec sum{};
        for (const Choice& choice : choices_of(row)) sum = fma(load(sorted[choice.row] + i), splat(choice.weight), sum);
        store(out[row] + i, sum);
      }
    });
  }

 private:
  // A counting sort. It is stable, so an expert's rows with one adapter stay together.
  void sort_by_expert(int experts) {
    next_rows_.assign(experts, 0);
    for (const Choice& choice : choices_) ++next_rows_[choice.expert];
    groups_.clear();
    for (int expert = 0, first = 0; expert < experts; ++expert) {
      const int count = std::exchange(next_rows_[expert], first);
      if (count) groups_.push_back({first, count, expert});
      first += count;
    }
    sources_.resize(choices_.size());
    for (int index = 0; Choice& choice : choices_) {
      choice.row = next_rows_[choice.expert]++;
      sources_[choice.row] = index++;
    }
  }

  ThreadPool& pool_;
  Linears linears_;
  std::vector<Choice> choices_;  // [row][top_k]
  std::vector<int> sources_;     // each sorted row's index in `choices_`
  std::vector<int> next_rows_;
  std::vector<RowGroup> groups_;
  Buffer ranks_, sorted_, inner_;
};

}  // namespace tokenwire
