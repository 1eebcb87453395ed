#include "native/io/stored_matrix.h"

#include <cfloat>

#include <numeric>

namespace cohort {
namespace {

constexpr int64_t kNestedBlock = 256;

Tensor readMatrix(Files& files, const Stored& stored, bool transposed, int64_t index, int64_t rows, int64_t columns) {
  const int64_t first = index * rows * columns;
  return transposed ? files.read({columns, rows}, stored, first).t().contiguous()
                    : files.read({rows, columns}, stored, first);
}

/// A vector in rows of `length`, with zeros at the end.
Tensor inBlocks(const Tensor& flat, int64_t length) {
  const int64_t padding = (length - flat.size(0) % length) % length;
  return (padding > 0 ? at::constant_pad_nd(flat, {0, padding}) : flat).view({-1, length});
}

/// The first `count` entries along `dim`, after each has been repeated so many `times`.
Tensor repeated(const Tensor& scales, int64_t dim, int64_t times, int64_t count) {
  return scales.index_select(dim, at::arange(count).floor_divide_(times));
}

/// The 256 levels of Dettmers' dynamic 8-bit type: 0, 1, and each decade from 10⁻⁶ on with twice the last one's steps.
Tensor dynamicLevels() {
  std::vector<Tensor> levels{at::tensor({0.0f, 1.0f})};
  for (int decade = 0; decade < 7; ++decade) {
    const Tensor edges = at::linspace(0.1, 1, (1 << decade) + 1);
    const Tensor middles = (edges.slice(0, 0, -1) + edges.slice(0, 1)) / 2 * std::pow(10.0, decade - 6);
    levels.insert(levels.end(), {middles, -middles});
  }
  return std::get<0>(at::cat(levels).sort());
}

/// The scales as they come back from double quantisation. They are then held in float32, so that a kernel reads one
/// number for a block.
Tensor quantizedTwice(const Tensor& scales) {
  static const Tensor levels = dynamicLevels(), bounds = (levels.slice(0, 0, -1) + levels.slice(0, 1)) / 2;
  // A lone row would be summed in parts, and its last bit would then depend on the number of threads.
  const Tensor offset = at::stack({scales, scales}).mean(1)[0];
  const Tensor blocks = inBlocks(scales - offset, kNestedBlock), largest = blocks.abs().amax(1, true);
  const Tensor codes = at::bucketize(blocks * largest.clamp_min(FLT_MIN).reciprocal(), bounds);
  return levels.take(codes).mul_(largest).flatten().narrow(0, 0, scales.size(0)).add_(offset);
}

Tensor readNf4Scales(Files& files, const StoredQuantization& stored, int64_t count) {
  const Tensor scales = files.read({count}, stored.scales);
  if (!stored.nested) return scales.to(at::kFloat);
  const auto& [levels, outer, block, offset] = *stored.nested;
  require(block > 0 && stored.scales.type == at::kByte, "doubly quantised scales must be bytes, in blocks");
  const Tensor largest = repeated(files.read({divideUp(count, block)}, outer), 0, block, count);
  return files.read({256}, levels).take(scales.to(at::kLong)).mul_(largest).add_(offset).to(at::kFloat);
}

/// With a row for each block of the flattened matrix.
WeightMatrix readNf4(const MatrixReader& reader, const MatrixSource& source, int64_t index, int64_t rows,
                     int64_t columns) {
  const int64_t count = rows * columns;
  if (source.quantizes) {
    const Tensor values =
        readMatrix(reader.files, source, source.transposed, index, rows, columns).to(reader.computeType);
    const WeightMatrix w = reader.host.quantizeNf4(inBlocks(values.flatten(), kNf4Block));
    return {w.values, source.quantizesScales ? quantizedTwice(w.scales.flatten()).unsqueeze(1) : w.scales, kNf4Block};
  }
  const int64_t block = source.quantization->blockColumns;
  require(index == 0 && !source.transposed && source.type == at::kByte && block > 0 && block % kNf4Block == 0,
          "an NF4 tensor must be one matrix of bytes, in blocks that are a multiple of 64");
  const Tensor scales = readNf4Scales(reader.files, *source.quantization, divideUp(count, block));
  return {inBlocks(reader.files.read({divideUp(count, 2)}, source), kNf4Block / 2),
          repeated(scales, 0, block / kNf4Block, divideUp(count, kNf4Block)).unsqueeze(1), kNf4Block};
}

/// With a scale for each `block` values of a row.
WeightMatrix readFp8(Files& files, const MatrixSource& source, int64_t index, int64_t rows, int64_t columns,
                     int64_t block) {
  auto [format, stored, blockRows, blockColumns, nested] = *source.quantization;
  if (source.transposed) std::swap(blockRows, blockColumns);
  require(source.type == at::kByte && blockRows > 0 && blockColumns > 0 && blockColumns % block == 0,
          "an FP8 tensor's blocks do not fit its parameter");
  Tensor scales =
      readMatrix(files, stored, source.transposed, index, divideUp(rows, blockRows), divideUp(columns, blockColumns));
  // A byte is an E8M0 exponent.
  scales = stored.type == at::kByte ? at::exp2(scales.to(at::kFloat) - 127) : scales.to(at::kFloat);
  return {readMatrix(files, source, source.transposed, index, rows, columns),
          repeated(repeated(scales, 1, blockColumns / block, columns / block), 0, blockRows, rows), columns};
}

}  // namespace

WeightMatrix MatrixReader::codes(const MatrixSource& source, int64_t index, int64_t rows, int64_t columns,
                                 int64_t block) const {
  return source.format() == WeightFormat::Nf4 ? readNf4(*this, source, index, rows, columns)
                                              : readFp8(files, source, index, rows, columns, block);
}

Tensor MatrixReader::values(const MatrixSource& source, int64_t index, int64_t rows, int64_t columns) const {
  if (source.format() == WeightFormat::Plain) return readMatrix(files, source, source.transposed, index, rows, columns);
  if (source.format() == WeightFormat::Nf4) {
    const Tensor padded = host.dequantize(readNf4(*this, source, index, rows, columns), computeType);
    return padded.flatten().narrow(0, 0, rows * columns).view({rows, columns});
  }
  // The tuned kernels need whole blocks of 64.
  const int64_t block =
      std::gcd(columns, source.transposed ? source.quantization->blockRows : source.quantization->blockColumns);
  const WeightMatrix w = readFp8(files, source, index, rows, columns, block);
  return block % kNf4Block == 0 ? host.dequantize(w, computeType) : host.Kernels::dequantize(w, computeType);
}

}  // namespace cohort
