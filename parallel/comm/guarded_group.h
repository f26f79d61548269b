// Lets a rank that has run out of memory withdraw from a step, without leaving its peers waiting.
#pragma once

#include <stdexcept>

#include "parallel/comm/communicator.h"

namespace braid::parallel {

/// A peer has declined a transfer, which has therefore not run.
class TransferDeclined : public std::runtime_error {
 public:
  TransferDeclined() : std::runtime_error("a peer has declined a transfer") {}
};

/// A group whose members confirm each transfer on the host before they start it. A member that cannot take
/// part calls `decline` in its place, and the others' call then throws `TransferDeclined`.
///
/// Confirming blocks until the peers have reached the same transfer, which a verified program allows.
class GuardedGroup final : public Communicator {
 public:
  /// `group` must outlive it.
  explicit GuardedGroup(Communicator& group) : group_(group) {}

  /// The ranks with which later exchanges are confirmed, pair by pair: two that are both ready exchange
  /// their messages, whatever the others do. Without any, the whole group confirms.
  void set_partners(std::vector<int> partners) { partners_ = std::move(partners); }

  /// For a rank that transfers in several groups within one action. This group is the inner one: a member
  /// that declines in it, or learns that another has, then also declines in `outer`.
  void pass_declines_to(GuardedGroup& outer) { outer_ = &outer; }
  /// Makes each of its transfers confirmed in those groups in turn, instead of in this one.
  void confirm_in(std::vector<GuardedGroup*> groups) { delegates_ = std::move(groups); }

  /// Confirms without a transfer.
  void confirm();
  void decline();

  int rank() const override { return group_.rank(); }
  int size() const override { return group_.size(); }
  Work all_reduce(const at::Tensor& data) override;
  Work reduce_scatter(const at::Tensor& data) override;
  Work all_gather(const at::Tensor& data) override;
  Work exchange(const std::vector<Message>& sends, const std::vector<Message>& receives) override;
  std::unique_ptr<Communicator> subgroup(const std::vector<int>& ranks) override {
    return group_.subgroup(ranks);
  }
  std::unique_ptr<Communicator> on_channel(Channel channel) override { return group_.on_channel(channel); }

 private:
  std::vector<int> declining_ranks(bool declines);

  Communicator& group_;
  std::vector<int> partners_;
  GuardedGroup* outer_ = nullptr;
  std::vector<GuardedGroup*> delegates_;
};

}  // namespace braid::parallel
