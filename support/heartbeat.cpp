#include "support/heartbeat.h"

#include <array>
#include <atomic>
#include <mutex>

namespace braid {
namespace {

std::atomic<int64_t> marks = 0;
std::atomic<int> waiters = 0;
std::atomic<int64_t> saved_step = 0;
thread_local bool is_thread_ignored = false;

std::mutex guard;  // For the rest.
std::array<char, 200> activity{"starting"};
size_t phase_length = std::string_view("starting").size();
std::vector<int> awaited;
bool has_begun = false;
std::string serialized_run;

// Returns where it ends.
size_t put(size_t place, std::string_view text) {
  place += text.copy(&activity.at(place), activity.size() - 1 - place);
  activity.at(place) = '\0';
  return place;
}

}  // namespace

Heartbeat current_heartbeat() {
  const std::scoped_lock lock(guard);
  return {marks, waiters > 0, has_begun, saved_step, serialized_run, activity.data(), awaited};
}

void mark_progress() { marks.fetch_add(is_thread_ignored ? 0 : 1, std::memory_order_relaxed); }

void ignore_progress_of_this_thread() { is_thread_ignored = true; }

void mark_begun(const std::string& run) {
  const std::scoped_lock lock(guard);
  has_begun = true;
  serialized_run = run;
}

void mark_saved(int64_t step) { saved_step = step; }

void mark_phase(std::string_view phase) {
  const std::scoped_lock lock(guard);
  phase_length = put(0, phase);
}

void mark_action(std::string_view action) {
  const std::scoped_lock lock(guard);
  put(put(phase_length, ": "), action);
}

const char* unguarded_activity() { return activity.data(); }

WaitingForPeers::WaitingForPeers() { ++waiters; }

WaitingForPeers::~WaitingForPeers() {
  if (--waiters == 0) {
    name({});
  }
}

void WaitingForPeers::name(std::vector<int> ranks) {
  const std::scoped_lock lock(guard);
  awaited = std::move(ranks);
}

}  // namespace braid
