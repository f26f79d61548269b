#include "support/vitals.h"

#include <atomic>

namespace braid {
namespace {

std::atomic<int64_t> marks = 0;
std::atomic<int> waiters = 0;
std::atomic<bool> has_begun = false;
std::atomic<int64_t> saved_step = 0;

}  // namespace

Vitals vitals() { return {marks, waiters > 0, has_begun, saved_step}; }

void mark_progress() { marks.fetch_add(1, std::memory_order_relaxed); }

void mark_begun() { has_begun = true; }

void mark_saved(int64_t step) { saved_step = step; }

WaitingForPeers::WaitingForPeers() { ++waiters; }

WaitingForPeers::~WaitingForPeers() { --waiters; }

}  // namespace braid
