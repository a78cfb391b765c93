// Fetches weights from memory while the tiles of a strip compute.
//
// Left alone, the first tile would wait for memory and the later ones would leave it idle. So each tile fetches
// its share of the next strip, in four streams, which a core reads faster than two.
#pragma once

#include <algorithm>

#include "../simd/vectors.h"

namespace tokenwire {

constexpr size_t kPrefetchBytes = 1024;  // how far a tile fetches ahead of itself

// For one of a strip's tiles, which calls `advance` for each kBytes that it reads.
template <int kBytes>
class StripPrefetcher {
 public:
  TW_INLINE StripPrefetcher(const char* strip, size_t strip_bytes, int tile, int tiles) : half_(strip_bytes / 2) {
    if (strip_bytes <= kLongestStrip) {
      tiles = std::min(tiles, kMostTiles);
      const int rounds = ceil_div(kMostRounds, tiles);
      second_ = half_ / 2;
      next_ = strip + strip_bytes + second_ * tile / tiles;
      stride_ = ceil_div(kBytes / kStreams, tiles * rounds);
      rounds_ = tile < tiles ? rounds : 0;
    } else {  // the first tile fetches for itself, two lines at a time from either panel
      second_ = kCacheLine;
      next_ = strip + kPrefetchBytes;
      stride_ = kBytes / 2 / kMostRounds;
      rounds_ = tile ? 0 : kMostRounds;
    }
  }

  TW_INLINE void advance() {
    // One round costs less than a branch around it.
    _Pragma("GCC unroll 1") for (int round = kMostRounds == 1 ? 1 : rounds_; round; --round, next_ += stride_) {
      for (const char* const at : {next_, next_ + half_}) __builtin_prefetch(at), __builtin_prefetch(at + second_);
    }
  }

 private:
  static constexpr size_t kLongestStrip = 256 * 1024;  // two must stay in the second-level cache, beside the inputs
  static constexpr int kStreams = 4, kMostRounds = ceil_div(kBytes, kStreams * kCacheLine);
  static constexpr int kMostTiles = 8;  // by then the strip has had time to arrive

  const char* next_;
  size_t half_, second_, stride_;  // the streams are at next_, plus half_ or second_ or both
  int rounds_;
};

}  // namespace tokenwire
