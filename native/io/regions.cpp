#include "native/io/regions.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <mutex>
#include <system_error>

namespace cohort {

class File {
 public:
  File(const std::string& path, int flags) : path_(path), descriptor_(open(path.c_str(), flags | O_CLOEXEC)) {
    if (descriptor_ < 0) fail();
  }
  File(const File&) = delete;
  ~File() { close(descriptor_); }

  /// Repeats `pread` or `pwrite` until all of a contiguous CPU tensor has been transferred.
  template <typename Call>
  void transfer(Call call, const Tensor& tensor, int64_t offset) const {
    char* bytes = static_cast<char*>(tensor.data_ptr());
    for (size_t done = 0; done < tensor.nbytes();) {
      const ssize_t moved =
          call(descriptor_, bytes + done, std::min<size_t>(tensor.nbytes() - done, 1 << 30), offset + done);
      if (moved == 0) throw std::runtime_error(path_ + " ends before its last tensor does");
      if (moved < 0 && errno != EINTR) fail();
      if (moved > 0) done += moved;
    }
  }

 private:
  [[noreturn]] void fail() const { throw std::system_error(errno, std::generic_category(), path_); }

  std::string path_;
  int descriptor_;
};

namespace {

/// The region's element range within its bucket.
Span spanOf(const Region& region, const Buckets& buckets) {
  require(region.bucket >= 0 && region.bucket < buckets.count(), "a tensor names a layer that the model lacks");
  const BucketLayout::Entry* entry = buckets.layout(region.bucket).find(region.slot);
  require(entry != nullptr, "a tensor names a parameter that the model lacks");
  require(region.rows.start >= 0 && region.rows.length > 0 && region.rows.length <= entry->shape[0] - region.rows.start,
          "a tensor does not fit its parameter");
  require(region.offset >= 0 && region.offset <= int64_t{1} << 60, "a tensor lies outside its file");
  const int64_t columns = entry->shape.size() == 2 ? entry->shape[1] : 1;
  return {entry->offset + region.rows.start * columns, region.rows.length * columns};
}

/// Fills `target` with the region's elements from index `first` on, indexed in the engine's layout.
void readElements(const File& file, const Region& region, int64_t elements, int64_t first, const Tensor& target) {
  if (region.transposed) {
    const Tensor stored = at::empty({elements / region.rows.length, region.rows.length}, at::dtype(region.type));
    file.transfer(pread, stored, region.offset);
    target.copy_(stored.t().flatten().narrow(0, first, target.numel()));
    return;
  }
  const bool direct = target.is_cpu() && target.scalar_type() == region.type;
  const Tensor stored = direct ? target : at::empty(target.sizes(), at::dtype(region.type));
  file.transfer(pread, stored, region.offset + first * stored.element_size());
  if (!direct) target.copy_(stored);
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
  for (const auto& [bucket, slot, rows, transposed, type, file, offset] : regions) {
    const std::filesystem::path path = std::filesystem::canonical(file);
    const auto written = static_cast<int64_t>(std::filesystem::last_write_time(path).time_since_epoch().count());
    identity += c10::str("\n", path.string(), " ", written, " ", offset, " ", type, " ", transposed, " ", bucket, " ",
                         slot, " ", rows.start, " ", rows.length);
  }
  return identity;
}

}  // namespace

StoredTensors::StoredTensors(std::span<const Region> regions) : regions_(regions.begin(), regions.end()) {
  for (const Region& region : regions) {
    std::shared_ptr<const File>& file = files_[region.file];
    if (!file) file = std::make_shared<const File>(region.file, O_RDONLY);
  }
}

Tensor StoredTensors::read(const Region& wanted, int64_t columns) const {
  const auto stored = std::ranges::find_if(regions_, [&](const Region& region) {
    return region.bucket == wanted.bucket && region.slot == wanted.slot && region.rows.start == wanted.rows.start &&
           region.rows.length == wanted.rows.length;
  });
  require(stored != regions_.end(), "a tensor is not among those that were read");
  const Tensor rows = at::empty({wanted.rows.length, columns});
  readElements(*files_.at(stored->file), *stored, rows.numel(), 0, rows.flatten());
  return rows;
}

void readRegions(std::span<const Region> regions, const Buckets& buckets) {
  for (const Region& region : regions) {
    const Span span = spanOf(region, buckets), mine = buckets.range(region.bucket);
    const int64_t start = std::max(span.start, mine.start), length = std::min(span.end(), mine.end()) - start;
    if (length <= 0) continue;
    readElements(File(region.file, O_RDONLY), region, span.length, start - span.start,
                 buckets.local(region.bucket).narrow(0, start - mine.start, length));
  }
}

void writeRegions(std::span<const Region> regions, const Buckets& buckets, bool writes,
                  const std::function<RowsOf(int64_t bucket)>& open) {
  RowsOf rowsOf;
  int64_t held = -1;
  // A write error such as a full disk is thrown only at the end, because the other ranks keep all-gathering and would
  // hang.
  std::exception_ptr failure;
  for (const Region& region : regions) {
    const Span span = spanOf(region, buckets);
    if (std::exchange(held, region.bucket) != region.bucket) {
      rowsOf = nullptr;
      rowsOf = open ? open(held) : gatherBucket(buckets, held, writes);
    }
    if (!writes || failure) continue;
    try {
      const Tensor rows = rowsOf(region, span);
      const Tensor stored = (region.transposed ? rows.t() : rows).to(region.type).contiguous();
      File(region.file, O_WRONLY).transfer(pwrite, stored, region.offset);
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
