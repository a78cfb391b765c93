// Working memory that is kept between steps.
#pragma once

#include <vector>

#include "arithmetic.h"

namespace tokenwire {

class Buffer {
 public:
  // Rows with room for `columns`, rounded up to kDepthStep. Their contents are whatever was left there.
  Rows shape(size_t rows, int columns) {
    // An odd number of cache lines, so that the rows of a tile fall into different cache sets.
    const size_t lines = round_up(columns, kDepthStep) / 16 | 1;
    if (lines_.size() < rows * lines) lines_.resize(rows * lines);
    return {reinterpret_cast<float*>(lines_.data()), lines * 16};
  }

 private:
  struct alignas(kCacheLine) Line { float values[16]; };
  std::vector<Line> lines_;
};

}  // namespace tokenwire
