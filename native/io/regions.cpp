#include "native/io/regions.h"

#include <fcntl.h>

#include <filesystem>
#include <mutex>
#include <system_error>

namespace cohort {
namespace {

const BucketLayout::Entry& entryOf(const Region& region, const Buckets& buckets) {
  require(region.bucket >= 0 && region.bucket < buckets.count(), "a tensor names a layer that the model lacks");
  const BucketLayout::Entry* entry = buckets.layout(region.bucket).find(region.slot);
  require(entry != nullptr, "a tensor names a parameter that the model lacks");
  require(region.rows.start >= 0 && region.rows.length > 0 &&
              region.rows.length <= entry->shape[0] - region.rows.start && region.matrices > 0 &&
              region.rows.length % region.matrices == 0,
          "a tensor does not fit its parameter");
  return *entry;
}

int64_t columnsOf(const Parameter& parameter) { return parameter.shape.size() == 2 ? parameter.shape[1] : 1; }

/// The part of this rank's shard that lies in `span` of a bucket, and where in `span` it starts.
std::pair<Tensor, int64_t> ownPartOf(const Buckets& buckets, int64_t bucket, Span span) {
  const Span mine = buckets.range(bucket);
  const int64_t start = std::max(span.start, mine.start), length = std::min(span.end(), mine.end()) - start;
  return {length > 0 ? buckets.local(bucket).narrow(0, start - mine.start, length) : Tensor(), start - span.start};
}

/// Reads matrix `index` of a region, which has these `rows` of a parameter that is not held quantised.
void readValues(const MatrixReader& reader, const Region& region, int64_t index, Span rows,
                const BucketLayout::Entry& entry, const Buckets& buckets) {
  const int64_t columns = columnsOf(entry), size = rows.length * columns;
  const auto [target, first] = ownPartOf(buckets, region.bucket, {entry.offset + rows.start * columns, size});
  if (!target.defined()) return;
  if (region.transposed || region.format() != WeightFormat::Plain) {
    target.copy_(reader.values(region, index, rows.length, columns).flatten().narrow(0, first, target.numel()));
  } else if (target.is_cpu() && target.scalar_type() == region.type) {
    reader.files.readInto(target, region, index * size + first);
  } else {
    target.copy_(reader.files.read(target.sizes(), region, index * size + first));
  }
}

/// The same for one that is.
void readCodes(const MatrixReader& reader, const Region& region, int64_t index, Span rows,
               const BucketLayout::Entry& entry, const Buckets& buckets) {
  require(region.format() == entry.quantization.format, "a tensor is not quantised as its parameter is");
  const at::ScalarType dtype = buckets.local(region.bucket).scalar_type();
  const int64_t size = at::elementSize(dtype);
  const int64_t codes = entry.codeBytesPerRow() / size, scales = entry.scalesPerRow() * sizeof(float) / size;
  const auto ofCodes = ownPartOf(buckets, region.bucket, {entry.offset + rows.start * codes, rows.length * codes});
  const auto ofScales = ownPartOf(buckets, region.bucket,
                                  {entry.offset + entry.shape[0] * codes + rows.start * scales, rows.length * scales});
  if (!ofCodes.first.defined() && !ofScales.first.defined()) return;
  const WeightMatrix w = reader.codes(region, index, rows.length, entry.shape[1], entry.quantization.block);
  for (const auto& [part, values] : {std::pair(ofCodes, w.values), {ofScales, w.scales}}) {
    const auto& [target, first] = part;
    // As bytes, which need not be valid numbers.
    if (target.defined())
      target.view(at::kByte).copy_(values.flatten().view(at::kByte).narrow(0, first * size, target.nbytes()));
  }
}

void writeMatrices(Files& files, const Region& region, const Tensor& rows) {
  const Tensor matrices = rows.unflatten(0, {region.matrices, -1});
  files.write(region.transposed ? matrices.mT() : matrices, region);
}

RowsOf gatherBucket(const Buckets& buckets, int64_t bucket, bool writes) {
  const Tensor full = buckets.shardedOver() ? buckets.gather(bucket)().flat() : buckets.local(bucket);
  // Synchronizes. Otherwise a GPU rank that does not write would queue every all-gather at once, and the last could
  // time out while rank 0 waits for the disk.
  if (!writes) full.narrow(0, 0, 1).cpu();
  return [full](const Region& region, Span span) {
    return full.narrow(0, span.start, span.length).to(at::kCPU).view({region.rows.length, -1});
  };
}

/// A cache key, which changes when a file is rewritten.
std::string identityOf(std::span<const Region> regions, const Placement& placement) {
  std::string identity = c10::str(placement.device, " ", placement.dtype);
  for (const Region& region : regions) {
    const std::filesystem::path path = std::filesystem::canonical(region.file);
    const auto written = static_cast<int64_t>(std::filesystem::last_write_time(path).time_since_epoch().count());
    identity += c10::str("\n", path.string(), " ", written, " ", region.offset, " ", region.type, " ",
                         region.transposed, " ", region.quantizes, region.quantizesScales, " ", region.bucket, " ",
                         region.slot, " ", region.rows.start, " ", region.rows.length);
  }
  return identity;
}

}  // namespace

StoredTensors::StoredTensors(std::span<const Region> regions, const Kernels& host, at::ScalarType computeType)
    : files_(O_RDONLY), reader_{files_, host, computeType} {
  for (const Region& region : regions) {
    regions_.emplace(Key{region.bucket, region.slot, region.rows.start, region.rows.length}, region);
    files_.open(region.file);
    if (!region.quantization) continue;
    files_.open(region.quantization->scales.file);
    if (const auto& nested = region.quantization->nested)
      files_.open(nested->levels.file), files_.open(nested->scales.file);
  }
}

Tensor StoredTensors::read(const Region& wanted, int64_t columns) {
  const auto found = regions_.find({wanted.bucket, wanted.slot, wanted.rows.start, wanted.rows.length});
  require(found != regions_.end(), "a tensor is not among those that were read");
  const Region& stored = found->second;
  require(columns > 0 && stored.matrices > 0 && stored.rows.length > 0, "a tensor is empty");
  const Tensor matrices = at::empty({stored.matrices, stored.rows.length / stored.matrices, columns});
  for (int64_t i = 0; i < stored.matrices; ++i) matrices[i].copy_(reader_.values(stored, i, matrices.size(1), columns));
  return matrices.flatten(0, 1);
}

void StoredTensors::copyTo(std::span<const Region> regions) {
  Files files(O_WRONLY);
  for (const Region& region : regions) writeMatrices(files, region, read(region, region.columns));
}

void readRegions(std::span<const Region> regions, const Buckets& buckets, const Kernels& host) {
  Files files(O_RDONLY);
  for (const Region& region : regions) {
    const BucketLayout::Entry& entry = entryOf(region, buckets);
    const MatrixReader reader{files, host, buckets.local(region.bucket).scalar_type()};
    const auto read = entry.quantization.format == WeightFormat::Plain ? readValues : readCodes;
    for (int64_t index = 0, rows = region.rows.length / region.matrices; index < region.matrices; ++index) {
      read(reader, region, index, {region.rows.start + index * rows, rows}, entry, buckets);
    }
  }
}

void writeRegions(std::span<const Region> regions, const Buckets& buckets, bool writes,
                  const std::function<RowsOf(int64_t bucket)>& open) {
  Files files(O_WRONLY);
  RowsOf rowsOf;
  int64_t held = -1;
  // A write error such as a full disk is thrown only at the end, because the other ranks keep all-gathering and would
  // hang.
  std::exception_ptr failure;
  for (const Region& region : regions) {
    const BucketLayout::Entry& entry = entryOf(region, buckets);
    require(open || entry.quantization.format == WeightFormat::Plain,
            "a quantised model is saved only with an adapter merged in");
    const Span span{entry.offset + region.rows.start * columnsOf(entry), region.rows.length * columnsOf(entry)};
    if (std::exchange(held, region.bucket) != region.bucket) {
      rowsOf = nullptr;
      rowsOf = open ? open(held) : gatherBucket(buckets, held, writes);
    }
    if (!writes || failure) continue;
    try {
      writeMatrices(files, region, rowsOf(region, span));
    } catch (const std::system_error&) {
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

std::shared_ptr<const Buckets> sharedBase(std::span<const Region> regions, const Placement& placement,
                                          const std::function<Buckets()>& read) {
  static std::mutex mutex;
  static std::map<std::string, std::weak_ptr<const Buckets>> bases;
  const std::string identity = identityOf(regions, placement);
  // Held while reading, so that two engines that open at the same time read the files once.
  const std::lock_guard lock(mutex);
  std::erase_if(bases, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<const Buckets> base = bases[identity].lock();
  if (!base) bases[identity] = base = std::make_shared<const Buckets>(read());
  return base;
}

}  // namespace cohort
