#include "cli/plan/measured_network.h"

#include <algorithm>
#include <iterator>
#include <set>
#include <sstream>

#include "support/encoding.h"
#include "support/files.h"
#include "support/text.h"
#include "support/units.h"

namespace braid::cli {

MeasuredNetwork read_netbench(const std::filesystem::path& file) {
  std::set<std::string> nodes;
  std::set<std::string> ranks;
  int64_t largest = 0;
  bool is_on_cpus = false;
  bool has_failed = false;
  double best = 0;
  for (const std::string& line : split_at(read_text_file(file), "\n")) {
    std::istringstream stream(line);
    const std::vector<std::string> words(std::istream_iterator<std::string>(stream), {});
    const auto on = std::ranges::find(words, "on");
    if (words.size() > 1 && words[1] == "Rank" && words.end() - on > 1) {
      nodes.insert(on[1]);
      is_on_cpus |= std::ranges::count(words, "CPU") > 0;
      if (!ranks.insert(words[2]).second) {
        throw bad_input("{} has more than one table; give each in a file of its own", file.string());
      }
    }
    has_failed |= line.ends_with(" FAILED");
    // Each half of a row ends with busbw and #wrong.
    if (words.size() < 11 || !parse_integer(words[0]) || !parse_integer(words[1])) {
      continue;
    }
    largest = std::max(largest, parse_integer(words[0]).value_or(0));
    for (const size_t back : {2, 6}) {
      double rate = 0;
      if (std::istringstream(words[words.size() - back]) >> rate) {
        best = std::max(best, rate);
      }
    }
  }
  if (ranks.size() < 2 || best <= 0) {
    throw bad_input(
        "{} has no bandwidth between two ranks; give all that `braid netbench` prints under a "
        "launcher, without --pairs",
        file.string());
  }
  MeasuredNetwork measured{nodes.size() > 1, best * 1e9};
  const auto warn = [&](const std::string& why) { measured.warnings.push_back(file.string() + " " + why); };
  if (largest < 8 * mebibyte) {
    warn(fmt::format("stops at {}, too little to fill a link; measure up to -e 128M", format_bytes(largest)));
  }
  if (is_on_cpus) {
    warn("was measured between CPUs, and GPUs may have other links");
  }
  if (has_failed) {
    warn("has wrong values, so do not train on those machines");
  }
  return measured;
}

}  // namespace braid::cli
