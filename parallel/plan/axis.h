// The names of a mesh's axes. mesh.h lays ranks out along them.
#pragma once

#include <array>

namespace braid::parallel {

/// `replicas` is `data` and `context` together: every copy of a stage's weights. Two pairs of axes divide it.
/// `shard` has the replicas that share one copy of what ZeRO shards, and `replicate` one replica of each such
/// group. `expert` has the replicas that share one copy of the experts, and `expert_shard` and
/// `expert_replicate` are ZeRO's two axes over those that hold the same experts.
enum class Axis { tensor, context, data, replicas, shard, replicate, expert, expert_shard, expert_replicate };

inline constexpr std::array all_axes = {Axis::tensor,   Axis::context,      Axis::data,
                                        Axis::replicas, Axis::shard,        Axis::replicate,
                                        Axis::expert,   Axis::expert_shard, Axis::expert_replicate};

}  // namespace braid::parallel
