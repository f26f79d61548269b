#include "data/corpus/thread_pool.h"

#include <algorithm>
#include <asio/post.hpp>
#include <asio/thread_pool.hpp>
#include <cmath>
#include <thread>
#include <vector>

#include "support/machine.h"

namespace braid::data {
namespace {

size_t usable_cores() {
  size_t cores = allowed_cores().size();
  if (const auto quota = core_quota()) {
    cores = std::min(cores, static_cast<size_t>(std::ceil(*quota)));
  }
  return std::max<size_t>(cores, 1);
}

}  // namespace

struct ThreadPool::Threads {
  asio::thread_pool pool{0};
  std::vector<std::jthread> attached;
};

ThreadPool::ThreadPool() : max_threads_(usable_cores()), threads_(std::make_unique<Threads>()) {}

ThreadPool::~ThreadPool() { threads_->pool.stop(); }

// Asio would start all its threads at once, but a corpus can have thousands of files that each need one.
void ThreadPool::post(std::function<void()> task) {
  asio::thread_pool& pool = threads_->pool;
  if (threads_->attached.size() < max_threads_) {
    threads_->attached.emplace_back([&pool] { pool.attach(); });
  }
  asio::post(pool, std::move(task));
}

}  // namespace braid::data
