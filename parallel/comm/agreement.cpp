#include "parallel/comm/agreement.h"

#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <numeric>

#include "parallel/comm/error_text.h"
#include "support/error.h"

namespace braid::parallel {

at::Tensor small_host_tensor(int64_t elements, at::ScalarType type) {
  const auto bytes = std::make_shared<std::vector<std::byte>>(elements * c10::elementSize(type));
  return at::from_blob(bytes->data(), {elements}, [bytes](void* /*data*/) {}, type);
}

std::vector<std::vector<double>> gather_numbers(Communicator& group, const std::vector<double>& numbers) {
  const at::Tensor table = small_host_tensor(group.size() * std::ssize(numbers), at::kDouble);
  const auto row = [&](int rank) { return table.data_ptr<double>() + rank * numbers.size(); };
  std::ranges::copy(numbers, row(group.rank()));
  group.all_gather(table).wait();
  std::vector<std::vector<double>> all(group.size());
  for (int rank = 0; rank < group.size(); ++rank) {
    all[rank].assign(row(rank), row(rank + 1));
  }
  return all;
}

std::vector<double> largest_of(Communicator& group, std::vector<double> numbers) {
  for (const std::vector<double>& theirs : gather_numbers(group, numbers)) {
    for (size_t i = 0; i < numbers.size(); ++i) {
      numbers[i] = std::max(numbers[i], theirs[i]);
    }
  }
  return numbers;
}

std::vector<double> sum_of(Communicator& group, const std::vector<double>& numbers) {
  std::vector<double> sums(numbers.size(), 0);
  for (const std::vector<double>& theirs : gather_numbers(group, numbers)) {
    std::ranges::transform(sums, theirs, sums.begin(), std::plus<>());
  }
  return sums;
}

bool on_any_rank(Communicator& group, bool value) { return largest_of(group, {value ? 1.0 : 0.0})[0] > 0; }

void barrier(Communicator& group) { gather_numbers(group, {0}); }

std::vector<std::string> gather_text(Communicator& group, const std::string& text) {
  const auto lengths = gather_numbers(group, {static_cast<double>(text.size())});
  const auto longest = static_cast<int64_t>(std::ranges::max(lengths)[0]);
  std::vector<std::string> all(group.size());
  if (longest == 0) {
    return all;
  }
  const at::Tensor table = small_host_tensor(group.size() * longest, at::kByte);
  const auto row = [&](int rank) { return static_cast<char*>(table.data_ptr()) + rank * longest; };
  std::ranges::copy(text, row(group.rank()));
  group.all_gather(table).wait();
  for (int rank = 0; rank < group.size(); ++rank) {
    all[rank].assign(row(rank), static_cast<size_t>(lengths[rank][0]));
  }
  return all;
}

// In each round, the ranks that have the text double.
std::string broadcast_text(Communicator& group, int root, const std::string& text) {
  const auto length =
      static_cast<int64_t>(gather_numbers(group, {static_cast<double>(text.size())})[root][0]);
  if (length == 0) {
    return "";
  }
  const at::Tensor bytes = small_host_tensor(length, at::kByte);
  auto* first = static_cast<char*>(bytes.data_ptr());
  if (group.rank() == root) {
    std::ranges::copy(text, first);
  }
  const int place = (group.rank() - root + group.size()) % group.size();
  for (int informed = 1; informed < group.size(); informed *= 2) {
    if (place < informed && place + informed < group.size()) {
      group.exchange({{(group.rank() + informed) % group.size(), bytes}}, {}).wait();
    } else if (place >= informed && place < 2 * informed) {
      group.exchange({}, {{(root + place - informed) % group.size(), bytes}}).wait();
    }
  }
  return {first, first + length};
}

void with_synced_errors(Communicator& group, const std::function<void()>& work) {
  std::string outcome;  // Empty, or the exit status followed by the message.
  try {
    work();
  } catch (const std::exception& error) {
    outcome = static_cast<char>(status_of(error)) + message_of(error);
  }
  const std::vector<std::string> outcomes = gather_text(group, outcome);
  const auto failed = std::ranges::find_if_not(outcomes, &std::string::empty);
  if (failed == outcomes.end()) {
    return;
  }
  const auto rank = static_cast<int>(failed - outcomes.begin());
  const std::string where = rank == 0 ? "" : fmt::format("on rank {}: ", rank);
  RankError::Causes causes;
  for (int each = rank; each < group.size(); ++each) {
    if (!outcomes[each].empty()) {
      causes[each] = outcomes[each].substr(1);
    }
  }
  throw RankError(static_cast<ExitStatus>(static_cast<unsigned char>(failed->front())),
                  where + failed->substr(1), std::move(causes));
}

std::optional<int> rank_out_of_memory_in(const std::function<void()>& work) {
  try {
    work();
    return std::nullopt;
  } catch (const RankOutOfMemory& error) {
    return error.rank();
  }
}

bool runs_out_of_memory(const std::function<void()>& work) {
  try {
    work();
    return false;
  } catch (const OutOfMemory&) {
    return true;
  } catch (const c10::OutOfMemoryError&) {
    return true;
  }
}

void require_memory(Communicator& group, bool has_run_out) {
  const auto outcomes = gather_numbers(group, {has_run_out ? 1.0 : 0.0});
  if (const auto first = std::ranges::find(outcomes, std::vector{1.0}); first != outcomes.end()) {
    throw RankOutOfMemory(static_cast<int>(first - outcomes.begin()));
  }
}

std::unique_ptr<Communicator> first_ranks(Communicator& group, int count) {
  std::vector<int> members(count);
  std::iota(members.begin(), members.end(), 0);
  return group.subgroup(members);
}

void on_first_ranks(Communicator& group, int count, const std::function<void(Communicator&)>& work) {
  std::exception_ptr error;
  try {
    if (group.rank() < count) {
      work(*first_ranks(group, count));
    }
  } catch (const AgreedError&) {
    error = std::current_exception();  // Those that wait have not agreed to it yet.
  }
  with_synced_errors(group, [&] {
    if (error) {
      std::rethrow_exception(error);
    }
  });
}

void on_first_rank(Communicator& group, const std::function<void()>& work) {
  with_synced_errors(group, [&] {
    if (group.rank() == 0) {
      work();
    }
  });
}

std::string ask_first_rank(Communicator& group, const std::function<std::string()>& work) {
  std::string answer;
  on_first_rank(group, [&] { answer = work(); });
  return broadcast_text(group, 0, answer);
}

}  // namespace braid::parallel
