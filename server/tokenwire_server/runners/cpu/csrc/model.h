// The plain data that describes a model and a step. abi.py mirrors these field for field, and Python
// owns all the memory that they point to.
#pragma once

#include <cstdint>

namespace tokenwire {

constexpr int kBlockTokens = 16;
constexpr int kPools = 2;  // of KV blocks: for the layers that see the whole context, and for sliding ones

enum class Format : int32_t { kFloat32, kBFloat16, kFloat16, kInt8, kFourBit, kMxfp4, kInt4, kFp8 };
enum class Activation : int32_t { kSilu, kGeluTanh, kReluSquared, kSigmoid };

// A linear layer, packed in panels as panel.h describes.
struct Matrix {
  const void* weights;
  const float* bias;    // or null
  const float* scales;  // quantized formats: [panel][block of depth][output]
  const void* tables;   // kFourBit: what the 16 codes stand for
  const int32_t* order;  // the input that each depth stands for, or null if that is its own
  int32_t outputs;      // padded with zeros, as the bias is
  int32_t depth;
  int32_t block_shift;  // a block is 2^block_shift deep
  Format format;
  int32_t integer_products;  // quantized formats: whether inputs are rounded to integers
  int32_t bfloat16_products;  // kFp8: whether inputs may be rounded to bfloat16
};

// Linear layers are named by their index in Model::linears, or by this where there is none.
constexpr int32_t kNoLinear = -1;

// One adapter's change to one linear layer; see LowRank in low_rank.py. An adapter is an array of these,
// in the order of Model::linears.
struct LowRank {
  Matrix up;  // float32; its depth is the rank
  const float* down;  // [vectors of the rank][depth][kLanes]; null in a layer that is left alone
  const float* gain;
  const float* shift;
  int32_t depth;
};

// The rest of the model is models/spec.py, with tensors in place of their names.
struct Norm {
  const float* weight;  // null: no norm
  int32_t size;
  int32_t weight_stride;  // from one group's weights to the next's; 0 if they share them
  float epsilon;
};

struct Rope {
  const float* table;  // [rope position][2 * pairs]: the cosines, then the sines
  int32_t pairs;       // 0: no rope
  int32_t interleaved;
};

struct AttentionSpec {
  Norm query_norm, key_norm, value_norm;
  Rope rope;
  const float* sinks;  // [head], or null
  // With no `key`, the layer reads the pages of an earlier one. With no `value`, values are the raw keys.
  int32_t query, key, value, gate, output;
  int32_t gate_per_head;
  int32_t heads, kv_heads, head_size;
  int32_t window;       // 0: the whole context
  int32_t pool;         // that its pages are in
  int32_t page_offset;  // of its first page, in elements from the start of a block
  float scale;
  float softcap;  // 0: none
  float query_growth;
  int32_t query_growth_period;
};

struct MlpSpec {
  int32_t gate, up, down;
  int32_t layer_input_column;  // if not negative, the gate multiplies the per-layer inputs from there on
  Activation activation;
  float limit, alpha;  // with a limit, the clamped SwiGLU takes the activation's place
};

struct RouterSpec {
  Norm norm;
  const float* bias;           // or null
  const float* expert_scales;  // or null
  int32_t logits, experts, top_k, groups, top_groups, sigmoid, normalize;
  float scale;
};

struct ExpertsSpec {
  RouterSpec router;
  Norm input_norm, routed_norm, shared_norm;
  MlpSpec routed;  // the first expert's; each other's linear layers follow those
  MlpSpec shared;  // with no `gate`, there is none
  int32_t shared_gate;
};

constexpr int kMostTaps = 16;

struct Convolution {
  const float* weights;  // [tap][padded channel], oldest tap first
  const float* bias;
  int32_t channels, taps;
  int32_t state_offset;  // in floats from the start of a state slot
};

struct ShortConvolutionSpec {
  Convolution convolution;
  int32_t input, input_gate, output_gate, output;
};

// A gated delta layer if it has a `rate`, and otherwise Mamba 2.
struct RecurrenceSpec {
  Convolution convolution;
  Norm norm;
  const float* log_decay;  // [head], for a step of 1
  const float* step_bias;  // [head]
  const float* skip;       // [head]; Mamba 2 only
  int32_t mixed, gate, step, rate, output;
  int32_t query_column, key_column, value_column;  // in the convolved outputs of `mixed`
  int32_t heads, key_heads, key_size, value_size;
  int32_t state_offset;
};

enum class Operation : int32_t { kAttention, kMlp, kShortConvolution, kRecurrence, kExperts };

// hidden = (hidden + output_norm(operation(input_norm(hidden))) * branch_scale) * stream_scale
struct Sublayer {
  Norm input_norm, output_norm;
  AttentionSpec attention;
  MlpSpec mlp;
  ShortConvolutionSpec short_convolution;
  RecurrenceSpec recurrence;
  ExpertsSpec experts;
  Operation operation;  // which of the five applies
  float branch_scale, stream_scale;
  int32_t finished_layers;  // after it, if it is the last of its layer; otherwise 0
};

struct Embedding {
  Matrix table;  // packed as a linear layer, so that a tied head shares it
  Norm norm;
  float scale;
};

struct LayerInputs {
  Embedding embedding;
  Norm norm;
  int32_t projection;  // kNoLinear: the model has no per-layer inputs
  float projection_scale, scale;
};

struct Model {
  Embedding embedding;
  LayerInputs layer_inputs;
  Norm final_norm;
  const Matrix* linears;
  const Sublayer* sublayers;
  int32_t sublayer_count, head;
  int32_t block_elements[kPools];  // the size of a block of the KV cache
  int32_t state_floats;            // the size of a slot of recurrent state
  Format cache_format;
  float logit_scale;
  float logit_softcap;  // 0: none
};

// See ImageRows in engine/image_rows.py.
struct ImageRows {
  const int32_t* rows;
  const float* features;
  const int32_t* rope_axes;
  const int32_t* pair_axes;
  const int32_t* ahead;
  int32_t count, depth, pair_count;
};

// See Batch in batch.py.
struct Step {
  const int32_t* token_ids;
  const int32_t* positions;
  const int32_t* rope_positions;
  const int32_t* row_starts;
  const int32_t* block_tables[kPools];
  const int32_t* state_slots;
  const int32_t* logit_rows;
  const LowRank* const* adapters;  // for each span, or null
  void* caches[kPools];
  float* states;
  float* logits;  // [logit_count][the head's outputs, or without a head the hidden size]
  float* hidden_states;  // [hidden_count][hidden size], after the final norm
  int32_t span_count, table_width, logit_count;
  int32_t hidden_count;  // 0, or the rows that want logits, or all rows
  int32_t max_rank;
  ImageRows images;  // all zero if there are none
};

}  // namespace tokenwire
