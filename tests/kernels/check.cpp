// The kernels against plain loops in double precision. It needs no Python, so it can run under an emulator.
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

#include "attention_tasks.h"
#include "linear/matmul.h"
#include "linear/packing.h"

using namespace tokenwire;

namespace {

std::mt19937 engine(0);
int checks = 0;

float noise() { return std::uniform_real_distribution<float>(-1, 1)(engine); }

void expect(bool holds, const char* what, int format) {
  ++checks;
  if (holds) return;
  std::printf("FAILED: %s, in format %d\n", what, format);
  std::exit(1);
}

// A value that all three floating types hold exactly.
float exact_noise() { return std::round(noise() * 127) / 64; }

struct Weights {
  std::vector<double> values;  // [output][depth]
  std::vector<char> packed, packed_scales;
  FourBitFormat::Tables tables;
  Matrix matrix{};
};

void pack_into(std::vector<char>& memory, Matrix& matrix, const void* rows) {
  memory.assign(packed_bytes(matrix), 0);
  matrix.weights = memory.data();
  ThreadPool pool(2);
  pack(pool, matrix, static_cast<const uint8_t*>(rows), matrix.outputs);
}

// With `extreme`, every weight is the largest or the least that its format has, as a test of overflow.
void make_weights(Weights& w, Format format, int depth, bool extreme) {
  const int outputs = 2 * kStrip, blocks = format == Format::kFourBit ? depth / 64 : 1;
  w.matrix = {.outputs = outputs, .depth = depth, .block_shift = blocks > 1 ? 6 : 20, .format = format};
  std::vector<uint8_t> rows(outputs * depth * sizeof(float));
  std::vector<float> scales(outputs * blocks), table(16);
  for (float& scale : scales) scale = 1.5f + noise();
  for (float& value : table) value = extreme ? -1 : noise();
  for (int at = 0; at < outputs * depth; ++at) {
    const int code = engine() % 256;
    if (format == Format::kInt8) {
      rows[at] = extreme ? 127 + at / depth % 2 : code;
      w.values.push_back(int8_t(rows[at]) * scales[at / depth]);
    } else if (format == Format::kFourBit) {
      rows[at / 2] |= code % 16 << (at % 2 ? 0 : 4);
      w.values.push_back(table[code % 16] * scales[at / 64]);
    } else {
      w.values.push_back(exact_noise());
      with_float_type(format, [&]<class T>(T) { narrow(w.values.back(), reinterpret_cast<T*>(rows.data()) + at); });
    }
  }
  pack_into(w.packed, w.matrix, rows.data());
  Matrix scale_matrix{.outputs = outputs, .depth = blocks, .format = Format::kFloat32};
  pack_into(w.packed_scales, scale_matrix, scales.data());
  FourBitFormat::fill(w.tables, table.data());
  w.matrix.scales = static_cast<const float*>(scale_matrix.weights);
  w.matrix.tables = &w.tables;
}

// With `extreme`, every weight is the largest, as above.
void make_mxfp4_weights(Weights& w, int depth, bool extreme) {
  constexpr double kMagnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  const int outputs = 2 * kStrip, words = ceil_div(depth, 128);
  w.matrix = {.outputs = outputs, .depth = depth, .block_shift = 7, .format = Format::kMxfp4};
  std::vector<uint8_t> rows(outputs * depth / 2), exponents(outputs * words * 4);
  for (uint8_t& exponent : exponents) exponent = 122 + engine() % 8;
  for (int at = 0; at < outputs * depth; ++at) {
    const int code = extreme ? 15 : engine() % 16, exponent = exponents[at / depth * words * 4 + at % depth / 32];
    rows[at / 2] |= code << at % 2 * 4;
    w.values.push_back(std::ldexp(kMagnitudes[code % 8] * (code < 8 ? 1 : -1), exponent - 127));
  }
  pack_into(w.packed, w.matrix, rows.data());
  Matrix scale_matrix{.outputs = outputs, .depth = words, .format = Format::kFloat32};
  pack_into(w.packed_scales, scale_matrix, exponents.data());
  w.matrix.scales = static_cast<const float*>(scale_matrix.weights);
}

// With `extreme`, every code is the largest.
void make_int4_weights(Weights& w, int depth, int block_shift, bool extreme) {
  const int outputs = 2 * kStrip, blocks = ((round_up(depth, kDepthStep) - 1) >> block_shift) + 1;
  w.matrix = {.outputs = outputs, .depth = depth, .block_shift = block_shift, .format = Format::kInt4};
  std::vector<uint8_t> rows(outputs * depth / 2);
  std::vector<uint32_t> words(outputs * blocks);
  for (uint32_t& word : words) word = std::bit_cast<uint32_t>(1.5f + noise());
  for (int at = 0; at < outputs * depth; ++at) {
    const uint32_t code = extreme ? 15 : engine() % 16, word = words[at / depth * blocks + (at % depth >> block_shift)];
    rows[at / 2] |= code << at % 2 * 4;
    w.values.push_back((code - word % 256 / 16.0) * std::bit_cast<float>(word / 256 * 256));
  }
  pack_into(w.packed, w.matrix, rows.data());
  Matrix scale_matrix{.outputs = outputs, .depth = blocks, .format = Format::kFloat32};
  pack_into(w.packed_scales, scale_matrix, words.data());
  w.matrix.scales = static_cast<const float*>(scale_matrix.weights);
}

// Every code but the two for NaN. Each must come back from `unpack` as exactly its value times its scale.
void make_fp8_weights(Weights& w, int depth, int block_shift) {
  const int outputs = 2 * kStrip, blocks = ((round_up(depth, kDepthStep) - 1) >> block_shift) + 1;
  w.matrix = {.outputs = outputs, .depth = depth, .block_shift = block_shift, .format = Format::kFp8};
  std::vector<uint8_t> rows(outputs * depth);
  std::vector<float> scales(outputs * blocks), unpacked(kPanel * depth);
  for (float& scale : scales) scale = 1.5f + noise();
  for (int at = 0; at < outputs * depth; ++at) {
    const int size = engine() % 127, exponent = size / 8, is_negative = engine() % 2;
    const float value = std::ldexp(size % 8 + (exponent ? 8 : 0), std::max(exponent, 1) - 10);
    rows[at] = size | is_negative << 7;
    w.values.push_back((is_negative ? -value : value) * scales[at / depth * blocks + (at % depth >> block_shift)]);
  }
  pack_into(w.packed, w.matrix, rows.data());
  Matrix scale_matrix{.outputs = outputs, .depth = blocks, .format = Format::kFloat32};
  pack_into(w.packed_scales, scale_matrix, scales.data());
  w.matrix.scales = static_cast<const float*>(scale_matrix.weights);
  unpack(w.matrix, 0, kPanel, unpacked.data());
  expect(std::equal(unpacked.begin(), unpacked.end(), w.values.begin()), "exact weights", int(Format::kFp8));
}

// Replaces a row's inputs with what ShortSumDot has made of them, which must be near.
void take_rounded_inputs(const Inputs& x, int row, int depth) {
  using Dot = ShortSumDot;
  const std::vector<float> exact(x.floats[row], x.floats[row] + round_up(depth, Dot::kBlock));
  for (int k = 0; k < depth; ++k) {
    const int first = k - k % Dot::kBlock, group = k / 2 % 2;
    const float* const block = x.integers[row] + k / Dot::kBlock * Dot::kBlockFloats;
    const double unit = x.scales[row][0], step = unit * read<std::array<int16_t, 2>>(block + Dot::kScale)[group];
    x.floats[row][k] = step * reinterpret_cast<const int8_t*>(block)[k - first];
    double size = 0;
    for (int i = 0; i < Dot::kBlock; ++i) size += i / 2 % 2 == group ? std::abs(exact[first + i]) : 0;
    const bool is_near = std::abs(x.floats[row][k] - exact[k]) <= 0.501 * step && step <= size / 125 + 1.01 * unit;
    expect(is_near, "a rounded input", int(Format::kInt8));
  }
}

// With `narrow`, inputs are rounded: to bfloat16 for FP8, where that has an instruction, and else to integers.
void check_linear(Format format, bool narrow, int depth, bool extreme = false, int block_shift = 6) {
  constexpr int kRows = 37;
  Weights w;
  if (format == Format::kInt4) make_int4_weights(w, depth, block_shift, extreme);
  else if (format == Format::kMxfp4) make_mxfp4_weights(w, depth, extreme);
  else if (format == Format::kFp8) make_fp8_weights(w, depth, block_shift);
  else make_weights(w, format, depth, extreme);
  const bool integer = narrow && format != Format::kFp8;
  w.matrix.integer_products = integer;
  w.matrix.bfloat16_products = narrow && !integer;
  Buffer buffers[6];
  const Rows floats = buffers[0].shape(kRows, depth);
  const Inputs x{floats, buffers[1].shape(kRows, depth), buffers[2].shape(kRows, depth), buffers[3].shape(kRows, depth),
                 floats};
  for (int row = 0; row < kRows; ++row) {
    for (int k = 0; k < depth; ++k) x.floats[row][k] = extreme ? row % 2 * 6 - 3 : exact_noise();
    // The fewer inputs a short sum has, the larger they become. The last row has one in all.
    for (int k = 1; extreme && format == Format::kInt8 && k < depth; ++k) {
      if (k % 16 > row || row == kRows - 1) x.floats[row][k] = 0;
    }
    // With the largest value in each block, 8 bits hold the inputs exactly.
    for (int k = 0; integer_form(w.matrix) && !extreme && k < depth; k += 32) x.floats[row][k] = 127.0f / 64;
    BFloat16Dot::convert(x.floats[row], depth, x.bfloat16s[row]);
    round_inputs(w.matrix, x, row);
    if (integer && format == Format::kInt8 && kShortSums) take_rounded_inputs(x, row, depth);
  }
  const Rows all = buffers[4].shape(kRows, kStrip), some = buffers[5].shape(kRows, kStrip);
  linear(w.matrix, 1, x, kRows, all);
  for (int row = 0; row < kRows; ++row) {
    for (int column = 0; column < kStrip; ++column) {
      double sum = 0, squares = 0;
      for (int k = 0; k < depth; ++k) {
        const double product = x.floats[row][k] * w.values[(kStrip + column) * depth + k];
        sum += product;
        squares += product * product;
      }
      const double allowed = (integer ? 2e-3 : 2e-5) * std::sqrt(squares);
      expect(std::abs(all[row][column] - sum) <= allowed, "a product", int(format));
    }
  }
  for (const int rows : {1, 2, 3, 4, 5, 6, 7, 11}) {
    linear(w.matrix, 1, x, rows, some);
    for (int row = 0; row < rows; ++row) {
      expect(std::equal(all[row], all[row] + kStrip, some[row]), "the same bits in a smaller batch", int(format));
    }
  }
}

template <class T>
void check_attention(Format format, int head_size, int window, float cap) {
  constexpr int kGroup = 3, kLength = kSegment + 40, kRows = 45, kBlocks = ceil_div(kLength, kBlockTokens);
  const AttentionSpec spec{.heads = kGroup, .kv_heads = 1, .head_size = head_size, .window = window, .scale = 0.3f,
                           .softcap = cap};
  std::vector<T> slots(kBlocks * page_elements(head_size));
  for (T& slot : slots) narrow(NAN, &slot);
  const Cache cache{slots.data(), page_elements(head_size)};
  std::vector<int32_t> blocks;
  for (int block = kBlocks; block--;) blocks.push_back(block);
  std::vector<Row> rows;
  std::vector<float> keys(kLength * head_size), values(keys), queries(kRows * kGroup * head_size);
  for (auto* numbers : {&keys, &values, &queries}) std::generate(numbers->begin(), numbers->end(), exact_noise);
  for (int position = 0; position < kLength; ++position) {
    const Row row{{blocks.data()}, position, position, nullptr};
    Pages<T>(cache, spec, 0).write(row, &keys[position * head_size], &values[position * head_size]);
    if (position >= kLength - kRows) rows.push_back(row);
  }

  const auto attend = [&](int threads, size_t rows_at_once) {
    ThreadPool pool(threads);
    AttentionTasks tasks(pool);
    std::vector<float> results(queries);
    for (size_t first = 0; first < kRows; first += rows_at_once) {
      const auto part = std::span(rows).subspan(first, rows_at_once);
      tasks.run<T>(spec, cache, part, Rows{results.data(), size_t(kGroup * head_size)}.from(first));
    }
    return results;
  };
  const std::vector<float> together = attend(1, kRows);
  expect(together == attend(2, 1), "the same bits row by row, with segments shared out", int(format));

  for (int query = 0; query < kRows * kGroup; ++query) {
    const int last = rows[query / kGroup].position;
    std::vector<double> mixed(head_size);
    double total = 0;
    for (int position = window ? last - window + 1 : 0; position <= last; ++position) {
      double score = 0;
      for (int i = 0; i < head_size; ++i) {
        score += 0.3 * queries[query * head_size + i] * keys[position * head_size + i];
      }
      const double weight = std::exp(cap ? cap * std::tanh(score / cap) : score);
      total += weight;
      for (int i = 0; i < head_size; ++i) mixed[i] += weight * values[position * head_size + i];
    }
    for (int i = 0; i < head_size; ++i) {
      const double allowed = kHasBFloat16Dot && format == Format::kBFloat16 ? 0.03 : 2e-5;
      expect(std::abs(together[query * head_size + i] - mixed[i] / total) < allowed, "attention", int(format));
    }
  }
}

}  // namespace

int main() {
  for (const Format format : {Format::kFloat32, Format::kBFloat16, Format::kFloat16}) {
    check_linear(format, false, 701);
    with_float_type(format, [&]<class T>(T) {
      check_attention<T>(format, 64, 0, 0);
      check_attention<T>(format, 22, 19, 4);
    });
  }
  for (const bool integer : {false, true}) {
    check_linear(Format::kInt8, integer, 1401);
    check_linear(Format::kFourBit, integer, 1408);
    check_linear(Format::kMxfp4, integer, 1440);
    for (const int block_shift : {5, 6, 7}) check_linear(Format::kInt4, integer, 1440, false, block_shift);
  }
  check_linear(Format::kFp8, false, 705, false, 5);
  for (const int block_shift : {7, 10}) check_linear(Format::kFp8, true, 705, false, block_shift);
  check_linear(Format::kInt8, true, 1024, true);
  check_linear(Format::kFourBit, true, 1024, true);
  check_linear(Format::kMxfp4, true, 1024, true);
  check_linear(Format::kInt4, true, 1024, true);
  std::printf("%d checks passed with %d lanes\n", checks, kLanes);
}
