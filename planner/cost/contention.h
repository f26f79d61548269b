// The simulator's clock, on which tasks share networks and cores.
#pragma once

#include <optional>
#include <queue>
#include <vector>

namespace braid::planner {

/// How much of one shared thing, such as a node's network or a machine's cores, a task takes at full speed.
/// One is all of it.
struct Demand {
  int resource = 0;
  double share = 0;

  auto operator<=>(const Demand&) const = default;
};

using Load = std::vector<Demand>;

/// Simulated time. While more than all of a resource is asked for, each task that needs it slows in
/// proportion.
class ContentionClock {
 public:
  explicit ContentionClock(int resources) : demand_(resources) {}

  double now() const { return now_; }

  /// Starts a task that would take `seconds` by itself. The load must outlast it.
  void start(int task, double seconds, const Load& load);

  /// Moves on to the end of the next task, and returns that task. Returns nothing once none is left.
  std::optional<int> finish_next();

 private:
  struct Shared {
    int task;
    const Load* load;
    double left;  // Seconds of work, as of `updated_at_`.
    double speed;
  };

  void update_progress();
  void update_speeds();

  using End = std::pair<double, int>;

  double now_ = 0;
  std::priority_queue<End, std::vector<End>, std::greater<>> alone_;
  std::vector<Shared> shared_;
  std::vector<double> demand_;
  double updated_at_ = 0;
  std::optional<End> first_shared_;  // With its index. Empty if the tasks have changed since it was found.
};

}  // namespace braid::planner
