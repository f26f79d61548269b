#include "launch/hosts/hostfile.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>
#include <sstream>

#include "support/encoding.h"
#include "support/files.h"
#include "support/text.h"

namespace braid::launch {
namespace {

constexpr size_t max_line_bytes = 4096;

// A name goes on ssh's command line, where one that starts with a dash would be an option.
bool is_host_name(std::string_view name) {
  const auto is_allowed = [](unsigned char letter) {
    return std::isalnum(letter) != 0 ||
           std::string_view(".-_:%").find(static_cast<char>(letter)) != std::string_view::npos;
  };
  const auto colons = std::ranges::count(name, ':');
  return !name.empty() && name.front() != '-' && colons != 1 && std::ranges::all_of(name, is_allowed);
}

// "slots = 4" is one setting, as it is to Open MPI.
std::vector<std::string> words_of(const std::string& line) {
  std::istringstream stream(fmt::to_string(fmt::join(split_at(line.substr(0, line.find('#')), "="), "=")));
  std::vector<std::string> words;
  for (std::string word; stream >> word;) {
    words.push_back(word);
  }
  return words;
}

// Removes and returns what DeepSpeed ignores: all text after the digits of a leading "slots=N".
std::string take_trailing_text(std::vector<std::string>& words) {
  const std::string_view key = "slots=";
  if (words.size() < 2 || !words[1].starts_with(key)) {
    return "";
  }
  const size_t end = std::min(words[1].find_first_not_of("0123456789", key.size()), words[1].size());
  if (end == key.size()) {
    return "";
  }
  const auto is_count = [](const std::string& word) { return word.find("slots=") != std::string::npos; };
  const auto rest = std::stable_partition(words.begin() + 2, words.end(), is_count);
  const std::string trailing = fmt::format("{} {}", words[1].substr(end), fmt::join(rest, words.end(), " "));
  words.erase(rest, words.end());
  words[1].erase(end);
  return trimmed(trailing);
}

// As in Open MPI, max_slots is the count if slots is not given.
std::optional<int> slots_in(const std::vector<std::string>& words, const std::string& where) {
  std::map<std::string, int> counts;
  for (size_t index = 1; index < words.size(); ++index) {
    const std::vector<std::string> sides = split_at(words[index], "=");
    const std::string key = sides[0] == "max-slots" ? "max_slots" : sides[0];
    if (sides.size() != 2 || (key != "slots" && key != "max_slots")) {
      throw bad_input("{}: cannot read {:?}; a line is a host and its slots, such as \"node-1 slots=4\"",
                      where, words[index]);
    }
    const int64_t count = parse_integer(sides[1]).value_or(-1);
    if (count < 0 || count > max_slots) {
      throw bad_input("{}: {} is {:?}, but it must be a number from 0 to {}", where, key, sides[1],
                      max_slots);
    }
    if (!counts.emplace(key, count).second) {
      throw bad_input("{}: {} is given twice", where, key);
    }
  }
  if (counts.size() == 2 && counts["slots"] > counts["max_slots"]) {
    throw bad_input("{}: slots is {}, but max_slots is {}", where, counts["slots"], counts["max_slots"]);
  }
  return counts.empty() ? std::nullopt : std::optional(counts.rbegin()->second);
}

// The slots that a filter names on each host. A host that is named alone has all of its own.
std::map<std::string, std::set<int>> parse_filter(const std::string& text, const char* flag,
                                                  const std::vector<Host>& hosts) {
  std::map<std::string, std::set<int>> named;
  for (const std::string& part : split_at(text, "@")) {
    const bool has_no_slot_list = std::ranges::count(hosts, part, &Host::name) > 0;
    const std::string name = has_no_slot_list ? part : part.substr(0, part.rfind(':'));
    const auto host = std::ranges::find(hosts, name, &Host::name);
    if (host == hosts.end()) {
      throw bad_input("{} names {:?}, which is not among the hosts; its form is host:0,2@other-host", flag,
                      name);
    }
    for (int slot = 0; has_no_slot_list && slot < host->slots; ++slot) {
      named[name].insert(slot);
    }
    if (has_no_slot_list) {
      continue;
    }
    for (const std::string& word : split_at(part.substr(name.size() + 1), ",")) {
      const int64_t slot = parse_integer(word).value_or(-1);
      if (slot < 0 || slot >= host->slots) {
        throw bad_input("{} names slot {:?} of {}, whose slots are 0 to {}", flag, word, name,
                        host->slots - 1);
      }
      named[name].insert(static_cast<int>(slot));
    }
  }
  return named;
}

}  // namespace

std::vector<Host> parse_hostfile(const std::string& text, const std::string& source,
                                 std::vector<std::string>* warnings) {
  std::vector<Host> hosts;
  std::map<std::string, size_t> indices;
  std::set<std::string> counted_hosts;
  std::string last_line = source;
  int number = 0;
  for (const std::string& line : split_at(text, "\n")) {
    ++number;
    if (line.empty() || line.starts_with('#')) {
      continue;
    }
    const std::string where = fmt::format("{}:{}", source, number);
    if (line.size() > max_line_bytes) {
      throw bad_input("{}: the line is over the limit of {} bytes; give each host a line of its own", where,
                      max_line_bytes);
    }
    std::vector<std::string> words = words_of(line);
    if (words.empty()) {
      continue;
    }
    if (!is_host_name(words[0])) {
      throw bad_input(
          "{}: {:?} is not a host name or an address. A line is like \"node-1 slots=4\"; a user or a port "
          "for ssh belongs in ~/.ssh/config",
          where, words[0]);
    }
    if (const std::string trailing = take_trailing_text(words); !trailing.empty() && warnings != nullptr) {
      warnings->push_back(fmt::format("{}: ignoring {:?} after {}", where, trailing, words[1]));
    }
    last_line = where;
    const std::optional<int> slots = slots_in(words, where);
    const auto [entry, is_new] = indices.try_emplace(words[0], hosts.size());
    if (std::ssize(indices) > max_hosts) {
      throw bad_input("{}: there are more hosts than the limit of {}", where, max_hosts);
    }
    if (!is_new && (slots || counted_hosts.contains(words[0]))) {
      throw bad_input("{}: {} is listed again; give each host one line", where, words[0]);
    }
    if (slots) {
      counted_hosts.insert(words[0]);
    }
    // To Open MPI, each bare mention of a host is one slot.
    if (is_new) {
      hosts.push_back({words[0], slots.value_or(1)});
    } else if (++hosts[entry->second].slots > max_slots) {
      throw bad_input("{}: {} has more than {} slots", where, words[0], max_slots);
    }
  }
  if (hosts.empty()) {
    throw bad_input("{} lists no host; give each a line, such as \"node-1 slots=4\"", source);
  }
  if (std::ranges::count(hosts, 0, &Host::slots) == std::ssize(hosts)) {
    throw bad_input("{}: slots is 0, and no other host has any; give one at least 1", last_line);
  }
  return hosts;
}

std::vector<Host> HostFilter::apply(const std::vector<Host>& hosts) const {
  const bool includes = !include.empty();
  std::map<std::string, std::set<int>> named;
  if (includes || !exclude.empty()) {
    named = parse_filter(includes ? include : exclude, includes ? "--include" : "--exclude", hosts);
  }
  std::vector<Host> kept;
  for (const Host& host : hosts) {
    std::vector<int> devices;
    const std::set<int>& chosen = named[host.name];
    for (int slot = 0; slot < host.slots; ++slot) {
      if (chosen.contains(slot) == includes) {
        devices.push_back(slot);
      }
    }
    const auto slots = static_cast<int>(devices.size());
    if (slots == 0) {
      continue;
    }
    kept.push_back({.name = host.name,
                    .slots = slots,
                    .devices = slots < host.slots ? devices : std::vector<int>(),
                    .component = host.component});
  }
  if (kept.empty()) {
    throw bad_input("{} leaves no host", includes ? "--include" : "--exclude");
  }
  if (host_count > std::ssize(kept)) {
    throw bad_input("--num-nodes is {}, but there {} only {}", host_count.value_or(0),
                    kept.size() == 1 ? "is" : "are", counted(std::ssize(kept), "host"));
  }
  kept.resize(host_count.value_or(kept.size()));
  for (Host& host : kept) {
    host.slots = slots_per_host.value_or(host.slots);
  }
  return kept;
}

std::vector<Host> read_hostfile(const std::filesystem::path& file, const HostFilter& filter,
                                std::vector<std::string>* warnings) {
  return filter.apply(parse_hostfile(read_text_file(file, max_hostfile_bytes), file.string(), warnings));
}

HostfileWatch::HostfileWatch(std::filesystem::path file, HostFilter filter, std::vector<Host> hosts)
    : file_(std::move(file)), filter_(std::move(filter)), known_{std::move(hosts)} {}

std::optional<std::vector<Host>> HostfileWatch::poll() {
  if (next_.valid() && next_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) {
    return std::nullopt;
  }
  const Reading reading = next_.valid() ? next_.get() : known_;
  next_ = std::async(std::launch::async, [file = file_, filter = filter_]() -> Reading {
    try {
      return {read_hostfile(file, filter)};
    } catch (const Error& error) {
      return {{}, error.what()};
    }
  });
  if (std::exchange(last_, reading) != reading || std::exchange(known_, reading) == reading) {
    return std::nullopt;
  }
  if (!reading.error.empty()) {
    throw bad_input("{}. The hosts stay as they were", reading.error);
  }
  return reading.hosts;
}

}  // namespace braid::launch
