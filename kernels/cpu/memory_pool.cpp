#include "kernels/cpu/memory_pool.h"

#include <c10/core/CPUAllocator.h>
#include <malloc.h>
#include <sys/mman.h>

#include <limits>
#include <map>
#include <mutex>
#include <set>
#include <unordered_map>
#include <unordered_set>

#include "support/error.h"
#include "support/files.h"
#include "support/range.h"
#include "support/sanitizers.h"
#include "support/units.h"

namespace braid::kernels::memory_pool {
namespace {

using Address = int64_t;

constexpr int64_t alignment = 256;
constexpr int64_t page = 2 * mebibyte;
constexpr int64_t segment = gibibyte;

void* pointer_to(Address address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr): this is an allocator.
}

// Best-fit allocation from large reservations of address space, which take memory only once touched. A
// sanitizer knows nothing of the blocks within a reservation. Under one, the arena only does the accounting,
// and each tensor comes from the heap, with guards around it and a quarantine after it.
class Arena {
 public:
  void* allocate(int64_t wanted) {
    const std::scoped_lock lock(mutex_);
    const int64_t bytes = round_up(wanted, alignment);
    if (const int64_t most = strict_ ? std::min(cap_, capacity_) : capacity_;
        usage_.used_bytes + bytes > most) {
      throw out_of_memory(bytes, "the allocator is capped at " + format_bytes(most));
    }
    if (gaps_by_size_.lower_bound({bytes, 0}) == gaps_by_size_.end()) {
      reserve(bytes);
    }
    const auto [size, address] = *gaps_by_size_.lower_bound({bytes, 0});
    remove_gap(address);
    if (size > bytes) {
      add_gap(address + bytes, size - bytes);
    }
    void* pointer = is_sanitized ? ::operator new(wanted, std::align_val_t{alignment}) : pointer_to(address);
    used_.emplace(pointer, Range{address, address + bytes});
    usage_.used_bytes += bytes;
    usage_.peak_used_bytes = std::max(usage_.peak_used_bytes, usage_.used_bytes);

    const size_t known = resident_pages_.size();
    for (int64_t number = address / page; number * page < address + bytes; ++number) {
      resident_pages_.insert(number);
    }
    if (resident_pages_.size() > known && resident_bytes() > cap_) {
      release_gaps();
    }
    return pointer;
  }

  void free(void* pointer) {
    const std::scoped_lock lock(mutex_);
    auto [begin, end] = used_.extract(pointer).mapped();
    if (is_sanitized) {
      ::operator delete(pointer, std::align_val_t{alignment});
    }
    usage_.used_bytes -= end - begin;
    if (gaps_.contains(end)) {
      end += remove_gap(end);
    }
    if (auto before = gaps_.lower_bound(begin); before != gaps_.begin()) {
      --before;
      if (before->first + before->second == begin) {
        begin -= remove_gap(before->first);
      }
    }
    add_gap(begin, end - begin);
  }

  void set_cap(int64_t bytes, bool strict) {
    const std::scoped_lock lock(mutex_);
    cap_ = bytes;
    strict_ = strict;
  }

  void set_capacity(int64_t bytes) {
    const std::scoped_lock lock(mutex_);
    capacity_ = bytes;
  }

  void trim() {
    const std::scoped_lock lock(mutex_);
    release_gaps();
  }

  Usage usage() {
    const std::scoped_lock lock(mutex_);
    usage_.resident_bytes = resident_bytes();
    return usage_;
  }

  void reset_peak() {
    const std::scoped_lock lock(mutex_);
    usage_.peak_used_bytes = usage_.used_bytes;
  }

 private:
  int64_t resident_bytes() const { return static_cast<int64_t>(resident_pages_.size()) * page; }

  OutOfMemory out_of_memory(int64_t wanted, const std::string& reason) const {
    return OutOfMemory(fmt::format(
        "out of memory: {} are in use, and {} more were refused ({}); set parallel.memory_limit lower",
        format_bytes(usage_.used_bytes), format_bytes(wanted), reason));
  }

  void reserve(int64_t at_least) {
    const int64_t bytes = round_up(at_least, segment);
    void* start = ::mmap(nullptr, bytes + page, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) {
      throw out_of_memory(at_least, system_reason());
    }
    ::madvise(start, bytes + page, MADV_HUGEPAGE);
    add_gap(round_up(reinterpret_cast<Address>(start), page), bytes);
  }

  void add_gap(Address address, int64_t bytes) {
    gaps_.emplace(address, bytes);
    gaps_by_size_.emplace(bytes, address);
  }

  int64_t remove_gap(Address address) {
    const int64_t bytes = gaps_.extract(address).mapped();
    gaps_by_size_.erase({bytes, address});
    return bytes;
  }

  void release_gaps() {
    for (const auto& [address, bytes] : gaps_) {
      for (int64_t number = ceil_div(address, page); number < (address + bytes) / page; ++number) {
        if (resident_pages_.erase(number) != 0) {
          ::madvise(pointer_to(number * page), page, MADV_DONTNEED);
        }
      }
    }
  }

  UninstrumentedMutex mutex_;
  std::unordered_map<void*, Range> used_;
  std::map<Address, int64_t> gaps_;
  std::set<std::pair<int64_t, Address>> gaps_by_size_;
  std::unordered_set<int64_t> resident_pages_;
  Usage usage_;
  int64_t cap_ = std::numeric_limits<int64_t>::max();
  bool strict_ = false;
  int64_t capacity_ = std::numeric_limits<int64_t>::max();
};

// Never destroyed: LibTorch frees tensors of its own after `main` has returned.
Arena& arena() {
  static auto* const instance = new Arena;
  return *instance;
}

class PoolAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    void* data = bytes == 0 ? nullptr : arena().allocate(static_cast<int64_t>(bytes));
    return {data, data, &release, c10::Device(c10::kCPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  static void release(void* data) {
    if (data != nullptr) {
      arena().free(data);
    }
  }
};

}  // namespace

void install() {
  static auto* const allocator = new PoolAllocator;
  c10::SetCPUAllocator(allocator, /*priority=*/1);
}

void set_cap(int64_t bytes, bool strict) { arena().set_cap(bytes, strict); }

void set_capacity(int64_t bytes) { arena().set_capacity(bytes); }

void trim() {
  arena().trim();
  ::malloc_trim(0);
}

Usage usage() { return arena().usage(); }

void reset_peak() { arena().reset_peak(); }

}  // namespace braid::kernels::memory_pool
