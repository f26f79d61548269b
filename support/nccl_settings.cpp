#include "support/nccl_settings.h"

#include <pwd.h>
#include <unistd.h>

#include <fstream>

#include "support/machine.h"

namespace braid {
namespace {

// NCCL asks the user database, and not $HOME.
std::string users_nccl_file() {
  const passwd* user = ::getpwuid(::getuid());
  return user != nullptr ? std::string(user->pw_dir) + "/.nccl.conf" : "";
}

}  // namespace

std::optional<std::string> nccl_setting(const std::string& name) {
  const std::optional<std::string> value = environment_variable(name);
  return value ? value : nccl_file_setting(name, environment_variable("NCCL_CONF_FILE"));
}

// NCCL takes a line as it is, with no spaces or quotes removed, and the first for each name.
std::optional<std::string> nccl_file_setting(const std::string& name,
                                             const std::optional<std::string>& conf_file) {
  for (const std::string& path :
       {conf_file ? *conf_file : users_nccl_file(), std::string("/etc/nccl.conf")}) {
    std::ifstream file(path);
    for (std::string line; std::getline(file, line);) {
      if (line.starts_with(name + "=")) {
        return line.substr(name.size() + 1);
      }
    }
  }
  return std::nullopt;
}

}  // namespace braid
