#include "checkpoints/preemption.h"

#include <algorithm>
#include <cstdlib>

#include "parallel/comm/agreement.h"
#include "support/first_error.h"
#include "support/signals.h"
#include "support/terminal.h"

namespace braid::checkpoints {

// Another save may be under way, and leaving takes time too.
double patience_seconds(double grace_seconds, double save_seconds) {
  return std::clamp(grace_seconds - 2 * save_seconds - 1, 0.0, grace_seconds / 2);
}

PreemptionHandler::PreemptionHandler(double grace_seconds, StateLock& state_lock, Saver& saver,
                                     std::function<StateView()> view, parallel::Communicator& world,
                                     CheckpointListener listener)
    : grace_seconds_(grace_seconds),
      state_lock_(state_lock),
      saver_(saver),
      view_(std::move(view)),
      channel_(world.on_channel(parallel::Channel::signals)),
      emit_(std::move(listener)),
      ticker_(std::clamp(grace_seconds / 40, 0.02, 0.5), [this](bool is_last) {
        bool goes_on = false;
        try {
          goes_on = poll(is_last);
        } catch (const PeerFailure&) {
          goes_on = false;  // The training thread finds that out too, and reports it.
        } catch (const std::exception& error) {
          fail_alone(error);
        }
        state_lock_.unblock();
        return goes_on;
      }) {}

bool PreemptionHandler::poll(bool is_shutting_down) {
  const std::optional<StopRequest> request = stop_request();
  const bool is_overdue =
      request && request->seconds_ago >= patience_seconds(grace_seconds_, saver_.expected_seconds());
  const std::vector<double> largest = largest_of(
      *channel_, {is_shutting_down ? 1.0 : 0.0, is_overdue ? static_cast<double>(request->signal) : 0.0});
  const bool has_any_rank_finished = largest[0] > 0;
  const auto overdue_signal = static_cast<int>(largest[1]);
  if (has_any_rank_finished) {
    return false;
  }
  if (overdue_signal == 0) {
    return true;
  }

  // A change that any rank has begun is made on all.
  const auto changes =
      static_cast<int64_t>(largest_of(*channel_, {static_cast<double>(state_lock_.block())})[0]);
  const bool is_ending_anyway = largest_of(*channel_, {state_lock_.allow_until(changes) ? 0.0 : 1.0})[0] > 0;
  if (is_ending_anyway) {
    return false;
  }
  save_and_exit(overdue_signal);
}

// The others may be waiting for this rank on any channel, until its launcher stops them.
void PreemptionHandler::fail_alone(const std::exception& error) const {
  tell_user(fmt::format("on rank {}: {}", channel_->rank(), error.what()));
  std::_Exit(static_cast<int>(status_of(error)));
}

void PreemptionHandler::save_and_exit(int signal) {
  ExitStatus status = status_after(signal);
  try {
    emit_(ExitMessage{saver_.stop(view_(), signal, /*abandons_work=*/true)});
  } catch (const AgreedError& error) {
    status = error.status();
    emit_(ExitMessage{error.what()});
  } catch (const std::exception& error) {
    fail_alone(error);
  }
  // No rank exits before the first has printed the reason. It may then seem to the others to have failed.
  FirstError().attempt([&] { barrier(*channel_); });
  std::_Exit(static_cast<int>(status));
}

}  // namespace braid::checkpoints
