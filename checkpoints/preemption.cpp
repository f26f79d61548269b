#include "checkpoints/preemption.h"

#include <algorithm>
#include <cstdlib>

#include "parallel/comm/agreement.h"
#include "support/first_error.h"
#include "support/signals.h"
#include "support/terminal.h"

namespace braid {

// Another save may be under way, and leaving takes time too.
double patience_seconds(double grace_seconds, double save_seconds) {
  return std::clamp(grace_seconds - 2 * save_seconds - 1, 0.0, grace_seconds / 2);
}

PreemptionHandler::PreemptionHandler(double grace_seconds, StateLock& state_lock, Saver& saver,
                                     std::function<StateView()> view, Communicator& world, Reporter& reporter)
    : grace_seconds_(grace_seconds),
      state_lock_(state_lock),
      saver_(saver),
      view_(std::move(view)),
      channel_(world.in_lane(Channel::notices)),
      reporter_(reporter),
      ticker_(std::clamp(grace_seconds / 40, 0.02, 0.5), [this](bool is_last) {
        bool goes_on = false;
        try {
          goes_on = poll(is_last);
        } catch (const PeerFailure&) {
          goes_on = false;  // The training thread finds that out too, and reports it.
        } catch (const std::exception& error) {
          fail_alone(error);
        }
        state_lock_.unbar();
        return goes_on;
      }) {}

bool PreemptionHandler::poll(bool is_leaving) {
  const std::optional<StopRequest> request = stop_request();
  const bool is_overdue =
      request && request->seconds_ago >= patience_seconds(grace_seconds_, saver_.expected_seconds());
  const std::vector<double> news = largest_of(
      *channel_, {is_leaving ? 1.0 : 0.0, is_overdue ? static_cast<double>(request->signal) : 0.0});
  if (news[0] > 0) {
    return false;
  }
  if (news[1] == 0) {
    return true;
  }

  // A change that any rank has begun is made on all.
  const auto passes =
      static_cast<int64_t>(largest_of(*channel_, {static_cast<double>(state_lock_.bar())})[0]);
  const bool is_ending_anyway = largest_of(*channel_, {state_lock_.admit(passes) ? 0.0 : 1.0})[0] > 0;
  if (is_ending_anyway) {
    return false;
  }
  save_and_exit(static_cast<int>(news[1]));
}

// The others may be waiting for this rank in any lane, until its launcher stops them.
void PreemptionHandler::fail_alone(const std::exception& error) const {
  tell_user(fmt::format("on rank {}: {}", channel_->rank(), error.what()));
  std::_Exit(static_cast<int>(status_of(error)));
}

void PreemptionHandler::save_and_exit(int signal) {
  ExitStatus status = status_after(signal);
  try {
    reporter_.last_words(saver_.stop(view_(), signal, /*abandons_work=*/true));
  } catch (const AgreedError& error) {
    status = error.status();
    reporter_.last_words(error.what());
  } catch (const std::exception& error) {
    fail_alone(error);
  }
  // No rank leaves before the first has spoken. It may then seem to the others to have failed.
  FirstError().attempt([&] { barrier(*channel_); });
  std::_Exit(static_cast<int>(status));
}

}  // namespace braid
