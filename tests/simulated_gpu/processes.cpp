// Carries the transfers of ranks that are processes, so that real launchers can start them.
#include <ATen/ops/empty.h>
#include <fmt/format.h>

#include <fstream>

#include "simulated_gpu/machine.h"
#include "support/machine.h"

namespace braid::simulated {
namespace {

namespace fs = std::filesystem;

fs::path in_network(const std::string& name) { return network_folder().value_or("") / name; }

// It appears whole, and only once.
void offer(const fs::path& path, Bytes bytes) {
  if (fs::exists(path)) {
    return;
  }
  const fs::path draft = path.string() + ".draft";
  std::ofstream(draft, std::ios::binary)
      .write(reinterpret_cast<const char*>(bytes.data()), std::ssize(bytes));
  fs::rename(draft, path);
}

at::Tensor taken(const fs::path& path, at::ScalarType type) {
  const auto bytes = static_cast<int64_t>(fs::file_size(path));
  const at::Tensor data = at::empty({bytes}, at::kByte);
  std::ifstream(path, std::ios::binary).read(static_cast<char*>(data.data_ptr()), bytes);
  return data.view(type);
}

}  // namespace

const std::optional<fs::path>& network_folder() {
  static const std::optional<fs::path> folder = environment_variable("BRAID_SIMULATED_NETWORK");
  return folder;
}

bool have_all_joined(const Clique& clique, int rank) {
  const auto mark_of = [&](int member) { return in_network(fmt::format("{}-joined-{}", clique.id, member)); };
  if (fs::exists(in_network(fmt::format("absent-{}", rank)))) {
    return false;
  }
  offer(mark_of(rank), {});
  for (int member = 0; member < clique.size; ++member) {
    if (!fs::exists(mark_of(member))) {
      return false;
    }
  }
  return true;
}

std::optional<std::vector<at::Tensor>> trade_through_files(const Call& call) {
  if (fs::exists(in_network(fmt::format("stall-{}", call.rank)))) {
    return std::nullopt;
  }
  const auto file_of = [&](int sender, int receiver) {
    return in_network(fmt::format("{}-{}-from-{}-to-{}", call.clique->id, call.number, sender, receiver));
  };
  if (call.kind != Call::Kind::receive) {
    offer(file_of(call.rank, call.peer), call.from);
  }
  std::vector<fs::path> wanted;
  if (call.kind == Call::Kind::send) {
    wanted.push_back(file_of(call.rank, call.peer));
  }
  if (call.kind == Call::Kind::receive) {
    wanted.push_back(file_of(call.peer, call.rank));
  }
  for (int rank = 0; call.is_collective() && rank < call.clique->size; ++rank) {
    wanted.push_back(file_of(rank, call.peer));
  }
  if (!std::ranges::all_of(wanted, [](const fs::path& path) { return fs::exists(path); })) {
    return std::nullopt;
  }
  std::vector<at::Tensor> inputs(wanted.size());
  std::ranges::transform(wanted, inputs.begin(),
                         [&](const fs::path& path) { return taken(path, call.type); });
  return inputs;
}

}  // namespace braid::simulated
