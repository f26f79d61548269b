// Parallel work on data files, such as tokenizing and checksumming, with the results in order.
#pragma once

#include <deque>
#include <functional>
#include <future>
#include <memory>
#include <optional>

namespace braid::data {

/// Runs tasks on up to one thread for each core that the process may use. Destroying it drops the tasks that
/// have not started, and waits for the rest.
class ThreadPool {
 public:
  ThreadPool();
  ~ThreadPool();

  size_t max_threads() const { return max_threads_; }
  /// The task must not throw.
  void post(std::function<void()> task);

 private:
  struct Threads;

  size_t max_threads_;
  std::unique_ptr<Threads> threads_;
};

/// Calls `consume(work(item))` for each item that `next` gives, until it gives none. `work` runs on all
/// cores, and the other two on this thread, in order. Only a few items for each core exist at once. Of
/// several errors, the one for the earliest item is thrown.
template <class Next, class Work, class Consume>
void map_in_order(const Next& next, const Work& work, const Consume& consume) {
  using Result = decltype(work(*next()));
  ThreadPool pool;
  std::deque<std::future<Result>> results;
  const auto start_another = [&] {
    try {
      auto item = next();
      if (!item) {
        return false;
      }
      const auto task = std::make_shared<std::packaged_task<Result()>>(
          [&work, input = std::move(*item)] { return work(input); });
      auto result = task->get_future();
      pool.post([task] { (*task)(); });
      results.push_back(std::move(result));
      return true;
    } catch (...) {
      std::promise<Result> failed;
      failed.set_exception(std::current_exception());
      results.push_back(failed.get_future());
      return false;
    }
  };
  for (bool has_more = true;; results.pop_front()) {
    while (has_more && results.size() < 2 * pool.max_threads() + 1) {
      has_more = start_another();
    }
    if (results.empty()) {
      return;
    }
    consume(results.front().get());
  }
}

}  // namespace braid::data
