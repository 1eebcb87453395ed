#include "native/io/regions.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace cohort {
namespace {

class File {
 public:
  File(const std::string& path, int flags) : path_(path), descriptor_(open(path.c_str(), flags | O_CLOEXEC)) {
    if (descriptor_ < 0) fail();
  }
  File(const File&) = delete;
  ~File() { close(descriptor_); }

  /// Repeats `pread` or `pwrite` until all of a contiguous host tensor has moved.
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

/// The region's part of its parameter, shaped as the file has it.
Tensor viewOf(const Region& region, const Parameters& parameters) {
  require(region.bucket >= 0 && region.bucket < std::ssize(parameters), "a tensor names a layer that the model lacks");
  const Tensor& parameter = parameters[region.bucket][region.slot];
  require(parameter.defined(), "a tensor names a parameter that the model lacks");
  require(region.rows.start >= 0 && region.rows.length > 0 && region.rows.end() <= parameter.size(0),
          "a tensor does not fit its parameter");
  const Tensor rows = parameter.narrow(0, region.rows.start, region.rows.length);
  return region.transposed ? rows.t() : rows;
}

}  // namespace

void readRegions(std::span<const Region> regions, const Parameters& parameters) {
  for (const Region& region : regions) {
    const Tensor target = viewOf(region, parameters);
    const bool direct = target.is_cpu() && target.is_contiguous() && target.scalar_type() == region.type;
    const Tensor stored = direct ? target : at::empty(target.sizes(), at::dtype(region.type));
    File(region.file, O_RDONLY).transfer(pread, stored, region.offset);
    if (!direct) target.copy_(stored);
  }
}

void writeRegions(std::span<const Region> regions, const Parameters& parameters) {
  for (const Region& region : regions) {
    const Tensor stored = viewOf(region, parameters).to(at::kCPU).to(region.type).contiguous();
    File(region.file, O_WRONLY).transfer(pwrite, stored, region.offset);
  }
}

}  // namespace cohort
