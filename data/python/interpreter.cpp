#include "data/python/interpreter.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <spawn.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <map>

#include "support/files.h"
#include "support/signals.h"

namespace braid::data::python {
namespace {

namespace fs = std::filesystem;

constexpr int server_socket = 3;

// With these, a library that a dataset imports would take its process for a rank, and try to join the job or
// load only one rank's samples.
constexpr std::array launcher_prefixes = {
    "RANK=",        "WORLD_SIZE=",    "LOCAL_RANK=",    "LOCAL_WORLD_SIZE=",
    "LOCAL_SIZE=",  "GROUP_RANK=",    "CROSS_RANK=",    "MASTER_ADDR=",
    "MASTER_PORT=", "TORCHELASTIC_",  "OMPI_",          "PMI_",
    "PMIX_",        "PRTE_",          "MV2_",           "MPI_LOCAL",
    "SLURM_PROCID", "SLURM_LOCALID=", "SLURM_NTASKS=",  "SLURM_STEP",
    "BRAID_RANK=",  "BRAID_WORLD=",   "BRAID_CHANNEL=", "BRAID_JOB_TOKEN="};

// The program or shared library that holds this address.
fs::path file_holding(const void* address) {
  Dl_info symbol{};
  link_map* object = nullptr;
  ::dladdr1(address, &symbol, reinterpret_cast<void**>(&object), RTLD_DL_LINKMAP);
  std::error_code unknown;
  return fs::canonical(object != nullptr && *object->l_name != '\0' ? object->l_name : "/proc/self/exe",
                       unknown);
}

// The file is in a prefix's bin/, lib/ or lib/ARCHITECTURE/.
std::optional<fs::path> find_in_prefix_of(const fs::path& file, const fs::path& wanted) {
  const fs::path prefix = file.parent_path().parent_path();
  for (const fs::path& found : {prefix / wanted, prefix.parent_path() / wanted}) {
    if (found.is_absolute() && ::access(found.c_str(), X_OK) == 0) {
      return found;
    }
  }
  return std::nullopt;
}

std::vector<std::string> server_environment() {
  std::map<std::string, std::string> variables;
  for (char** each = environ; *each != nullptr; ++each) {
    const std::string_view text = *each;
    if (std::ranges::none_of(launcher_prefixes, [&](const char* start) { return text.starts_with(start); })) {
      variables.emplace(text.substr(0, text.find('=')), text.substr(text.find('=') + 1));
    }
  }
  // Without this copy of the package, the interpreter must have its own.
  if (const auto package = find_in_prefix_of(file_holding(&launcher_prefixes), "share/braid/python")) {
    std::string& path = variables["PYTHONPATH"];
    path = package->string() + (path.empty() ? "" : ":") + path;
  }
  variables["PYTHONSAFEPATH"] = "1";  // No file in the working folder stands in for a module of PyTorch's.
  variables["PYTHONHASHSEED"] = "0";  // A set of strings has the same order on every rank.
  for (const char* name : {"OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"}) {
    variables[name] = "1";
  }
  std::vector<std::string> assignments;
  assignments.reserve(variables.size());
  for (const auto& [name, value] : variables) {
    assignments.push_back(fmt::format("{}={}", name, value));
  }
  return assignments;
}

std::vector<char*> as_arguments(std::vector<std::string>& words) {
  std::vector<char*> pointers(words.size() + 1, nullptr);
  std::ranges::transform(words, pointers.begin(), [](std::string& word) { return word.data(); });
  return pointers;
}

}  // namespace

std::vector<std::string> interpreters_to_try(const std::optional<std::string>& chosen) {
  if (chosen) {
    return {*chosen};
  }
  std::vector<std::string> interpreters{"python3"};
  link_map* libtorch = nullptr;
  if (void* handle = ::dlopen("libc10.so", RTLD_LAZY | RTLD_NOLOAD)) {
    ::dlinfo(handle, RTLD_DI_LINKMAP, static_cast<void*>(&libtorch));
    if (const auto own = find_in_prefix_of(file_holding(libtorch->l_ld), "bin/python3")) {
      interpreters.push_back(*own);
    }
    ::dlclose(handle);
  }
  return interpreters;
}

// Unlike fork, posix_spawn is safe beside the memory that UCX and MPI have registered.
pid_t start_data_server(const std::string& interpreter, int socket) {
  std::vector<std::string> words{interpreter, "-m", "braid.data", std::to_string(server_socket)};
  std::vector<std::string> assignments = server_environment();

  posix_spawn_file_actions_t files{};
  ::posix_spawn_file_actions_init(&files);
  ::posix_spawn_file_actions_adddup2(&files, socket, server_socket);
  ::posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  ::posix_spawn_file_actions_adddup2(&files, STDERR_FILENO, STDOUT_FILENO);

  posix_spawnattr_t attributes{};
  ::posix_spawnattr_init(&attributes);
  const sigset_t blocked = stop_signal_set();  // Until the server handles them.
  ::posix_spawnattr_setsigmask(&attributes, &blocked);
  ::posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK);

  pid_t process = 0;
  errno = ::posix_spawnp(&process, interpreter.c_str(), &files, &attributes, as_arguments(words).data(),
                         as_arguments(assignments).data());
  const std::optional<std::string> problem = errno != 0 ? std::optional(system_reason()) : std::nullopt;
  ::posix_spawnattr_destroy(&attributes);
  ::posix_spawn_file_actions_destroy(&files);
  if (problem) {
    throw bad_input("{} cannot be run: {}", interpreter, *problem);
  }
  return process;
}

}  // namespace braid::data::python
