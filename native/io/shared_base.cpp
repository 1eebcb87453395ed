#include "native/io/shared_base.h"

#include <filesystem>
#include <map>
#include <mutex>

namespace cohort {
namespace {

/// Changes when a file is written again.
std::string identityOf(std::span<const Region> regions, const Placement& placement) {
  std::string identity = c10::str(placement.device, " ", placement.dtype);
  for (const auto& [bucket, slot, rows, transposed, type, file, offset] : regions) {
    const std::filesystem::path path = std::filesystem::canonical(file);
    const auto written = static_cast<int64_t>(std::filesystem::last_write_time(path).time_since_epoch().count());
    identity += c10::str("\n", path.string(), " ", written, " ", offset, " ", type, " ", transposed, " ", bucket, " ",
                         static_cast<int>(slot), " ", rows.start, " ", rows.length);
  }
  return identity;
}

}  // namespace

std::shared_ptr<const Buckets> sharedBase(std::span<const Region> regions, const Placement& placement,
                                          const std::function<Buckets()>& read) {
  static std::mutex mutex;
  static std::map<std::string, std::weak_ptr<const Buckets>> bases;
  const std::string identity = identityOf(regions, placement);
  // Held while reading, so that two engines that open together read once.
  const std::lock_guard lock(mutex);
  std::erase_if(bases, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<const Buckets> base = bases[identity].lock();
  if (!base) bases[identity] = base = std::make_shared<const Buckets>(read());
  return base;
}

}  // namespace cohort
