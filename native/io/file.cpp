#include "native/io/file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace cohort {
namespace {

[[noreturn]] void fail(const std::string& path) { throw std::system_error(errno, std::generic_category(), path); }

/// Repeats `pread` or `pwrite` until all of the tensor has been transferred.
void transfer(auto call, int descriptor, const Tensor& tensor, const Stored& stored, int64_t first) {
  require(stored.offset >= 0 && stored.offset <= int64_t{1} << 60, "a tensor lies outside its file");
  const int64_t offset = stored.offset + first * tensor.element_size();
  char* bytes = static_cast<char*>(tensor.data_ptr());
  for (size_t done = 0; done < tensor.nbytes();) {
    const ssize_t moved =
        call(descriptor, bytes + done, std::min<size_t>(tensor.nbytes() - done, 1 << 30), offset + done);
    if (moved == 0) throw std::runtime_error(stored.file + " ends before its last tensor does");
    if (moved < 0 && errno != EINTR) fail(stored.file);
    if (moved > 0) done += moved;
  }
}

}  // namespace

Files::~Files() {
  for (const auto& [path, descriptor] : descriptors_) close(descriptor);
}

int Files::open(const std::string& path) {
  if (const auto known = descriptors_.find(path); known != descriptors_.end()) return known->second;
  const int descriptor = ::open(path.c_str(), flags_ | O_CLOEXEC);
  if (descriptor < 0) fail(path);
  return descriptors_[path] = descriptor;
}

void Files::readInto(const Tensor& target, const Stored& stored, int64_t first) {
  transfer(pread, open(stored.file), target, stored, first);
}

Tensor Files::read(at::IntArrayRef shape, const Stored& stored, int64_t first) {
  const Tensor values = at::empty(shape, at::dtype(stored.type));
  readInto(values, stored, first);
  return values;
}

void Files::write(const Tensor& values, const Stored& stored) {
  transfer(pwrite, open(stored.file), values.to(stored.type).contiguous(), stored, 0);
}

}  // namespace cohort
