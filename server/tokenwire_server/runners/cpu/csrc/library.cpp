// What Python calls through ctypes. No exception crosses this boundary.
#include <string_view>

#include "decoder.h"
#include "linear/quantize.h"

using namespace tokenwire;

// Calls body(pool), on one thread if there are few weights. False if the threads cannot be started.
template <class Body>
static bool with_pool(int threads, size_t weights, Body body) try {
  ThreadPool pool(weights < 1 << 18 ? 1 : threads);
  const ThreadPool::Awake awake(pool);
  body(pool);
  return true;
} catch (const std::exception&) {
  return false;
}

#pragma GCC visibility push(default)
extern "C" {

int32_t tokenwire_lanes() { return kLanes; }

// The size of a struct of model.h, or 0 for another name.
size_t tokenwire_struct_bytes(const char* name) {
#define TW_SIZE(type) if (std::string_view(name) == #type) return sizeof(type);
  TW_SIZE(Matrix) TW_SIZE(LowRank) TW_SIZE(Norm) TW_SIZE(Rope) TW_SIZE(AttentionSpec) TW_SIZE(MlpSpec)
  TW_SIZE(Convolution) TW_SIZE(ShortConvolutionSpec) TW_SIZE(RecurrenceSpec) TW_SIZE(RouterSpec)
  TW_SIZE(ExpertsSpec) TW_SIZE(Sublayer) TW_SIZE(Embedding) TW_SIZE(LayerInputs) TW_SIZE(Model) TW_SIZE(Step)
  TW_SIZE(ImageRows)
  return 0;
}

size_t tokenwire_page_elements(int32_t head_size) { return page_elements(head_size); }

int32_t tokenwire_convolution_floats(const Convolution* spec) { return state_floats(*spec); }

int32_t tokenwire_recurrence_floats(const RecurrenceSpec* spec) { return state_floats(*spec); }

size_t tokenwire_packed_bytes(const Matrix* matrix) { return packed_bytes(*matrix); }

bool tokenwire_pack(const Matrix* matrix, const uint8_t* rows, int32_t outputs, int32_t threads) {
  return with_pool(threads, size_t(outputs) * matrix->depth, [&](ThreadPool& pool) { pack(pool, *matrix, rows, outputs); });
}

bool tokenwire_to_int8(const void* weights, Format format, int32_t threads, int32_t outputs, int32_t depth,
                       int8_t* codes, float* scales) {
  return with_pool(threads, size_t(outputs) * depth, [&](ThreadPool& pool) {
    with_float_type(format, [&]<class T>(T) {
      to_int8(pool, static_cast<const T*>(weights), outputs, depth, codes, scales);
    });
  });
}

size_t tokenwire_table_bytes() { return sizeof(FourBitFormat::Tables); }

void tokenwire_fill_tables(FourBitFormat::Tables* tables, const float* values) { FourBitFormat::fill(*tables, values); }

// A packed matrix as float32 [outputs][depth].
void tokenwire_unpack(const Matrix* matrix, float* to) {
  for (int first = 0; first < matrix->outputs; first += kPanel) {
    unpack(*matrix, first, kPanel, to + size_t(first) * matrix->depth);
  }
}

// Null if the threads cannot be started.
Decoder* tokenwire_open(const Model* model, int32_t threads) try {
  return new Decoder(*model, threads);
} catch (const std::exception&) {
  return nullptr;
}

void tokenwire_close(Decoder* decoder) { delete decoder; }

// False if there is no memory for the step.
bool tokenwire_run(Decoder* decoder, const Step* step) try {
  decoder->run(*step);
  return true;
} catch (const std::exception&) {
  return false;
}

}
#pragma GCC visibility pop
