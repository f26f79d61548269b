// Memory, and the rules on who may touch it when.
#include "simulated_gpu/machine.h"

#include <c10/util/Exception.h>

#include <cstdlib>
#include <cstring>
#include <sstream>

#include "support/error.h"
#include "support/range.h"

namespace braid::simulated {
namespace {

// All ones is NaN in every format, so reading what was never written shows. Each buffer ends in a guard of
// it.
constexpr auto poison = std::byte{0xFF};
constexpr size_t guard_bytes = 64;

bool overlap(Bytes a, Bytes b) { return a.data() < b.data() + b.size() && b.data() < a.data() + a.size(); }

Gpu::Allocation* allocation_of(Gpu& gpu, Bytes buffer) {
  auto after = gpu.allocations.upper_bound(buffer.data());
  if (after != gpu.allocations.begin()) {
    auto& [start, allocation] = *--after;
    if (buffer.data() + buffer.size() <= start + allocation.bytes) {
      return &allocation;
    }
  }
  machine().fail("a buffer is not in this GPU's memory");
  return nullptr;
}

bool is_in_flight(Gpu& gpu, Bytes buffer) {
  gpu.compute.advance_to(gpu.host);
  gpu.in_flight.erase(gpu.in_flight.begin(), gpu.in_flight.upper_bound(gpu.compute.transfers));
  return std::ranges::any_of(gpu.in_flight, [&](const auto& entry) { return overlap(entry.second, buffer); });
}

void free_unused(Gpu& gpu) {
  const auto end = gpu.freed_after.upper_bound(gpu.transfers_ended);
  std::for_each(gpu.freed_after.begin(), end, [](const auto& entry) { std::free(entry.second); });
  gpu.freed_after.erase(gpu.freed_after.begin(), end);
}

}  // namespace

// Never destroyed: LibTorch frees tensors of its own after `main` has returned.
Machine& machine() {
  static auto* const instance = new Machine;
  return *instance;
}

void Machine::fail(const std::string& cause) {
  if (fault.empty()) {
    fault = "simulated GPU: " + cause;
  }
  changed.notify_all();
}

void Machine::run_until(Lock& lock, const std::function<bool()>& done) {
  while (fault.empty() && !done()) {
    if (move_transfers(*this)) {
      changed.notify_all();
    } else if (fault.empty()) {
      // Another process cannot notify.
      if (network_folder()) {
        changed.wait_for(lock, std::chrono::milliseconds(1));
      } else {
        changed.wait(lock);
      }
    }
  }
}

void Machine::wait_for(Lock& lock, Gpu& gpu, Clock point) {
  if (point.computations > gpu.host.computations || point.transfers > gpu.host.transfers) {
    ++gpu.host_waits;
  }
  run_until(lock, [&] { return gpu.transfers_ended >= point.transfers; });
  gpu.host.advance_to(point);
}

void Machine::start(Gpu& gpu, Clock& stream, Transfer transfer) {
  stream.advance_to(gpu.host);
  const bool is_download = transfer.front().kind == Call::Kind::download;
  if (!is_download && stream.transfers < gpu.transfers_started()) {
    fail("two NCCL kernels could run on one GPU at once");
  }
  stream.transfers = gpu.transfers_started() + 1;
  for (const Call& call : transfer) {
    for (const Bytes buffer : {call.from, is_download ? Bytes() : call.to}) {
      const Gpu::Allocation* allocation = buffer.empty() ? nullptr : allocation_of(gpu, buffer);
      if (allocation == nullptr) {
        continue;
      }
      if (allocation->last_computation > stream.computations) {
        fail("a transfer could start before compute is done with its buffer");
      }
      gpu.in_flight.emplace(stream.transfers, buffer);
    }
  }
  gpu.queue.push_back(std::move(transfer));
  changed.notify_all();
}

void Machine::reset() {
  const std::scoped_lock lock(mutex);
  for (Gpu& gpu : gpus) {
    gpu.transfers_ended = INT64_MAX;
    free_unused(gpu);
    gpu = {.used_bytes = gpu.used_bytes, .allocations = std::move(gpu.allocations)};
    for (auto& [start, allocation] : gpu.allocations) {
      allocation.last_computation = 0;
    }
  }
  cliques.clear();
  fault.clear();
  open_communicators = 0;
  connection_bytes = 0;
  compute_ignores_events = transfers_ignore_events = corrupts_sums = false;
}

std::vector<int>& shown_gpus() {
  thread_local std::vector<int> numbers = [] {
    const char* chosen = std::getenv("CUDA_VISIBLE_DEVICES");
    std::istringstream list(chosen != nullptr ? chosen : "0");
    std::vector<int> found;
    for (int number = 0; list >> number; list.ignore()) {
      found.push_back(number);
    }
    return found;
  }();
  return numbers;
}

void show_gpus(std::vector<int> numbers) { shown_gpus() = std::move(numbers); }

int& current_index() {
  thread_local int index = 0;
  return index;
}

Gpu& current_gpu() { return machine().gpus.at(shown_gpus().at(current_index())); }

void* allocate(size_t bytes) {
  const std::scoped_lock lock(machine().mutex);
  Gpu& gpu = current_gpu();
  const int64_t wanted = gpu.used_bytes + static_cast<int64_t>(bytes);
  TORCH_CHECK_WITH(OutOfMemoryError, wanted <= std::min(gpu.cap_bytes, gpu.memory_bytes - gpu.nccl_bytes),
                   "CUDA out of memory");
  TORCH_CHECK_WITH(OutOfMemoryError, gpu.allocations_until_refusal-- != 0, "CUDA out of memory");
  if (gpu.retries_each_allocation) {
    ++gpu.allocator_retries;
  }
  free_unused(gpu);
  auto* data = static_cast<std::byte*>(
      std::aligned_alloc(256, round_up(static_cast<int64_t>(bytes + guard_bytes), 256)));
  std::fill_n(data, bytes + guard_bytes, poison);
  // The real allocator may hand out memory that queued compute is still using for something else.
  gpu.allocations[data] = {bytes, gpu.compute.computations, gpu.traffic.has_value()};
  if (gpu.traffic) {
    gpu.traffic->largest_allocation = std::max(gpu.traffic->largest_allocation, static_cast<int64_t>(bytes));
  }
  gpu.used_bytes = wanted;
  gpu.peak_bytes = std::max(gpu.peak_bytes, wanted);
  return data;
}

void release(void* data) {
  const std::scoped_lock lock(machine().mutex);
  for (Gpu& gpu : machine().gpus) {
    const auto entry = gpu.allocations.extract(static_cast<std::byte*>(data));
    if (entry.empty()) {
      continue;
    }
    const Bytes buffer(entry.key(), entry.mapped().bytes);
    if (is_in_flight(gpu, buffer)) {
      machine().fail("a buffer was freed in flight");
    }
    if (std::count(buffer.data() + buffer.size(), buffer.data() + buffer.size() + guard_bytes, poison) !=
        guard_bytes) {
      machine().fail("something wrote past the end of a buffer");
    }
    gpu.used_bytes -= std::ssize(buffer);
    gpu.freed_after.emplace(gpu.transfers_started(), buffer.data());
  }
}

void compute_on(const std::vector<Bytes>& buffers) {
  Machine::Lock lock(machine().mutex);
  Gpu& gpu = current_gpu();
  machine().run_until(lock, [&] { return gpu.transfers_ended >= gpu.compute.transfers; });
  ++gpu.compute.computations;
  for (const Bytes buffer : buffers) {
    if (buffer.empty()) {
      continue;
    }
    if (is_in_flight(gpu, buffer)) {
      machine().fail("a buffer was touched in flight");
    }
    if (Gpu::Allocation* allocation = allocation_of(gpu, buffer)) {
      allocation->last_computation = gpu.compute.computations;
    }
  }
  if (!machine().fault.empty()) {
    throw failure("{}", machine().fault);
  }
}

void count_traffic(const std::string& operation, const std::vector<Bytes>& buffers) {
  const std::scoped_lock lock(machine().mutex);
  Gpu& gpu = current_gpu();
  if (!gpu.traffic) {
    return;
  }
  ++gpu.traffic->launches;
  for (const Bytes buffer : buffers) {
    const Gpu::Allocation* allocation = buffer.empty() ? nullptr : allocation_of(gpu, buffer);
    if (allocation != nullptr && allocation->is_counted) {
      gpu.traffic->bytes[operation] += std::ssize(buffer);
    }
  }
}

std::vector<Bytes> rest_of_allocations(std::vector<Bytes> starts) {
  const std::scoped_lock lock(machine().mutex);
  for (Bytes& buffer : starts) {
    if (buffer.empty()) {
      continue;
    }
    const auto& [start, allocation] = *std::prev(current_gpu().allocations.upper_bound(buffer.data()));
    buffer = {buffer.data(), start + allocation.bytes};
  }
  return starts;
}

void wait_for_compute() {
  Machine::Lock lock(machine().mutex);
  machine().wait_for(lock, current_gpu(), current_gpu().compute);
}

}  // namespace braid::simulated
