#include "launch/agent/environment.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <ranges>

#include "launch/agent/process.h"
#include "launch/net/token.h"
#include "support/encoding.h"
#include "support/files.h"
#include "support/machine.h"
#include "support/terminal.h"
#include "support/text.h"

namespace braid::launch {
namespace {

bool is_variable_name(const std::string& name) {
  const auto is_allowed = [](unsigned char letter) { return std::isalnum(letter) != 0 || letter == '_'; };
  return !name.empty() && std::ranges::all_of(name, is_allowed);
}

// DeepSpeed passes these lines through a shell, which removes their quotes.
std::string unquoted(const std::string& value) {
  const bool is_quoted =
      value.size() > 1 && value.front() == value.back() && (value.front() == '"' || value.front() == '\'');
  return is_quoted ? value.substr(1, value.size() - 2) : value;
}

std::vector<std::filesystem::path> variable_files() {
  const auto chosen = environment_variable("DS_ENV_FILE");
  const std::filesystem::path name = chosen.value_or(".deepspeed_env");
  std::vector<std::filesystem::path> files;
  std::error_code ignored;
  if (const auto home = environment_variable("HOME")) {
    files.push_back(*home / name);
  }
  if (files.empty() || !std::filesystem::equivalent(files.front(), name, ignored)) {
    files.push_back(name);
  }
  std::erase_if(files, [&](const auto& file) { return !std::filesystem::exists(file, ignored); });
  if (chosen && files.empty()) {
    throw bad_input("DS_ENV_FILE is {}, but there is no such file", *chosen);
  }
  return files;
}

}  // namespace

std::map<std::string, std::string> parse_variables(const std::string& text, const std::string& source) {
  std::map<std::string, std::string> variables;
  int number = 0;
  for (const std::string& line : split_at(text, "\n")) {
    ++number;
    if (line.empty() || line.starts_with('#')) {
      continue;
    }
    const std::string setting = line.substr(line.starts_with("export ") ? 7 : 0);
    const size_t equals = setting.find('=');
    const std::string name = trimmed(setting.substr(0, equals));
    // The error does not quote the line, as it may hold a secret.
    if (equals == std::string::npos || !is_variable_name(name)) {
      throw bad_input("{}:{}: a line must be NAME=VALUE, such as NCCL_DEBUG=INFO", source, number);
    }
    if (name == token_variable) {
      throw bad_input("{}:{}: {} belongs in the launcher's own environment", source, number, name);
    }
    variables[name] = unquoted(trimmed(setting.substr(equals + 1)));
  }
  return variables;
}

std::map<std::string, std::string> chosen_variables(const std::vector<std::string>& requests) {
  // Without the endpoint, other nodes would take a bucket's name for one at AWS.
  constexpr std::array names{"BRAID_NCCL_TIMEOUT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_REGION"};
  const Variables present = current_variables();
  std::map<std::string, std::string> chosen;
  for (const auto& [name, value] : present) {
    if (name.starts_with("NCCL_") || name.starts_with("UCX_") || std::ranges::count(names, name) > 0) {
      chosen[name] = value.value_or("");
    }
  }
  for (const std::filesystem::path& file : variable_files()) {
    const auto listed = parse_variables(read_text_file(file), file.string());
    for (const auto& [name, value] : listed) {
      chosen[name] = value;
    }
    if (listed.empty()) {
      continue;
    }
    tell_user(
        fmt::format("{} gives the workers {}", file.string(), fmt::join(std::views::keys(listed), ", ")));
  }
  for (const std::string& request : requests) {
    const std::string name = request.substr(0, request.find('='));
    if (name == token_variable) {
      throw bad_input("--env must not name {}, which reaches the nodes by itself", token_variable);
    }
    if (name.empty()) {
      throw bad_input("--env takes NAME or NAME=VALUE, but one has no name");
    }
    if (name == request && !present.contains(name)) {
      throw bad_input("--env names {}, which is not set", name);
    }
    chosen[name] = name == request ? present.at(name).value_or("") : request.substr(name.size() + 1);
  }
  return chosen;
}

}  // namespace braid::launch
