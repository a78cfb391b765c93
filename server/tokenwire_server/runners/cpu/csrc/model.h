// The plain data that describes a model and a step. abi.py mirrors these field for field, and Python
// owns all the memory that they point to.
#pragma once

#include <cstdint>

namespace tokenwire {

constexpr int kBlockTokens = 16;

enum class Format : int32_t { kFloat32, kBFloat16, kFloat16, kInt8, kFourBit };
enum class Activation : int32_t { kSilu, kGeluTanh };

// A linear layer, packed in panels as panel.h describes.
struct Matrix {
  const void* weights;
  const float* bias;    // or null
  const float* scales;  // quantized formats: [panel][block of depth][output]
  const void* tables;   // kFourBit: what the 16 codes stand for
  int32_t outputs;      // padded with zeros, as the bias is
  int32_t depth;
  int32_t block_shift;  // a block is 2^block_shift deep
  Format format;
  int32_t integer_products;  // quantized formats: whether inputs are rounded to int16
};

enum Projection { kQuery, kKey, kValue, kOutput, kGate, kUp, kDown, kProjectionCount };

// One adapter's change to one linear layer; see LowRank in low_rank.py. An adapter is an array of these:
// [layer][projection], then the head.
struct LowRank {
  Matrix down, up;  // float32; `down` is padded to panels only, and is null in a layer that is left alone
  const float* gain;
  const float* shift;
};

struct Layer {
  Matrix projections[kProjectionCount];
  const float* attention_norm;
  const float* mlp_norm;
  const float* query_norm;  // these four are null in models without them
  const float* key_norm;
  const float* attention_output_norm;
  const float* mlp_output_norm;
  int32_t window;  // 0: the whole context
};

struct Model {
  Matrix embedding, head;
  const Layer* layers;
  const float* final_norm;
  const float* rope;  // [position][head_size]: the cosines, then the sines
  int32_t layer_count, hidden_size, heads, kv_heads, head_size;
  Activation activation;
  Format cache_format;
  float norm_epsilon, embedding_scale, attention_scale;
  float attention_softcap, logit_softcap;  // 0: none
};

// See Batch in batch.py.
struct Step {
  const int32_t* token_ids;
  const int32_t* positions;
  const int32_t* row_starts;
  const int32_t* block_tables;
  const int32_t* logit_rows;
  const LowRank* const* adapters;  // for each span, or null
  void* cache;
  float* logits;  // [logit_count][head.outputs]
  int32_t span_count, table_width, logit_count;
  int32_t max_rank;
};

}  // namespace tokenwire
