#include "cpu/ranking.h"

#include <algorithm>

namespace stagebench {

void rank_keys(Ranked* entries, int64_t count, int64_t wanted, Ranking ranking) {
  Ranked *const end = entries + count, *const last = entries + wanted - 1;
  if (ranking == Ranking::kStable) {
    return std::sort(entries, end, [](const Ranked& a, const Ranked& b) {
      return a.key < b.key || (a.key == b.key && a.position < b.position);
    });
  }
  // Which of equal keys wins depends on the algorithm, so it is chosen as for torch.topk.
  const auto by_key = [](const Ranked& a, const Ranked& b) { return a.key < b.key; };
  if (wanted <= count / 64) return std::partial_sort(entries, last + 1, end, by_key);
  std::nth_element(entries, last, end, by_key);
  if (ranking == Ranking::kTop) std::sort(entries, last, by_key);
}

}  // namespace stagebench
