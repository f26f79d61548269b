#include "data/corpus/thread_pool.h"

#include <algorithm>
#include <cmath>

#include "support/machine.h"

namespace braid {
namespace {

size_t usable_cores() {
  size_t cores = allowed_cores().size();
  if (const auto quota = core_quota()) {
    cores = std::min(cores, static_cast<size_t>(std::ceil(*quota)));
  }
  return std::max<size_t>(cores, 1);
}

}  // namespace

ThreadPool::ThreadPool() : max_threads_(usable_cores()) {}

ThreadPool::~ThreadPool() {
  const std::scoped_lock lock(mutex_);
  is_closing_ = true;
  changed_.notify_all();
}

void ThreadPool::post(std::function<void()> task) {
  if (threads_.size() < max_threads_) {
    threads_.emplace_back([this] {
      while (const auto taken = take()) {
        taken();
      }
    });
  }
  const std::scoped_lock lock(mutex_);
  tasks_.push_back(std::move(task));
  changed_.notify_one();
}

std::function<void()> ThreadPool::take() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return is_closing_ || !tasks_.empty(); });
  if (is_closing_) {
    return nullptr;
  }
  std::function<void()> task = std::move(tasks_.front());
  tasks_.pop_front();
  return task;
}

}  // namespace braid
