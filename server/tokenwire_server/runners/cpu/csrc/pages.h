// A pool of the KV cache: [block][layer][kv head], each a page of 16 tokens' keys followed by their values.
// Layers may differ in their heads, and one that shares another's keys and values has no pages.
//
// Keys are stored as [head size][token] and values as [token][head size]. In that order both products of
// attention are the ordinary tile, and need no shuffles.
#pragma once

#include "simd/arithmetic.h"

namespace tokenwire {

// A token being computed. The rows of one sequence share `blocks`.
struct Row {
  const int32_t* blocks[kPools];
  int position, rope_position;
  const LowRank* adapter;
  // Only for an image's token.
  const float* features = nullptr;
  int rope_axes[2] = {};  // its row and column under a multimodal rope
  int ahead[2] = {};      // how many later positions it sees, in layers without a window and with one
};

struct Cache {
  void* data;
  size_t block_elements;
};

inline int padded_head_size(int head_size) { return round_up(head_size, 2 * kLanes); }
inline size_t page_elements(int head_size) { return size_t(kBlockTokens) * (head_size + padded_head_size(head_size)); }

// One layer's and one kv head's part of the cache.
template <class T>
class Pages {
 public:
  static constexpr int kParts = kPerLane<T>;

  Pages(Cache cache, const AttentionSpec& spec, int kv_head)
      : pool_(spec.pool),
        head_size_(spec.head_size),
        value_stride_(padded_head_size(head_size_)),
        block_stride_(cache.block_elements),
        base_(static_cast<T*>(cache.data) + spec.page_offset + page_elements(head_size_) * kv_head) {}

  T* key(const int32_t* blocks, int position) const {
    return page(blocks, position) + position % kBlockTokens * kParts;
  }

  T* value(const int32_t* blocks, int position) const {
    return page(blocks, position) + head_size_ * kBlockTokens + position % kBlockTokens * value_stride_;
  }

  // Element `step * kParts + part` of the keys of a vector of tokens.
  static TW_INLINE Vec read_keys(const T* key, size_t step, int part) {
    return load_part(key + step * kParts * kBlockTokens, part);
  }

  // Vector `v` of one token's value.
  static TW_INLINE Vec read_value(const T* value, int v) {
    return load_part(value + v / kParts * kParts * kLanes, v % kParts);
  }

  // The same vector of two tokens' bfloat16 values, side by side in each lane.
  static TW_INLINE Bits read_value_pair(const T* first, const T* second, int v) {
    const Bits a = read<Bits>(first + v / 2 * 2 * kLanes), b = read<Bits>(second + v / 2 * 2 * kLanes);
    return v % 2 ? a >> 16 | (b & 0xffff0000) : (a & 0xffff) | b << 16;
  }

  void write(Row row, const float* new_key, const float* new_value) const {
    T* const to_key = key(row.blocks[pool_], row.position);
    T* const to_value = value(row.blocks[pool_], row.position);
    unsigned i = 0;
    if constexpr (kParts == 2) {
      for (; i + 2 * kLanes <= unsigned(head_size_); i += 2 * kLanes) {
        float keys[kLanes];
        BFloat16Dot::convert(new_key + i, 2 * kLanes, keys);
        for (unsigned k = 0; k < kLanes; ++k) std::memcpy(to_key + (i + 2 * k) * kBlockTokens, keys + k, 4);
        const Bits pairs = as_bfloat16_pairs(load(new_value + i), load(new_value + i + kLanes));
        std::memcpy(to_value + i, &pairs, sizeof pairs);
      }
    }
    for (; i < unsigned(head_size_); ++i) {
      const unsigned v = i / kLanes;
      narrow(new_key[i], to_key + i / kParts * kParts * kBlockTokens + i % kParts);
      narrow(new_value[i], to_value + (v / kParts * kLanes + i % kLanes) * kParts + v % kParts);
    }
  }

 private:
  T* page(const int32_t* blocks, int position) const {
    return base_ + blocks[position / kBlockTokens] * block_stride_;
  }

  int pool_, head_size_, value_stride_;
  size_t block_stride_;
  T* base_;
};

}  // namespace tokenwire
