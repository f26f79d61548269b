#include "runtime/offline/measured_network.h"

#include <algorithm>
#include <iterator>
#include <set>
#include <sstream>

#include "support/files.h"
#include "support/text.h"

namespace braid {

MeasuredNetwork read_netbench(const std::filesystem::path& file) {
  std::set<std::string> nodes;
  int ranks = 0;
  double best = 0;
  for (const std::string& line : split_at(read_text(file), "\n")) {
    std::istringstream stream(line);
    const std::vector<std::string> words(std::istream_iterator<std::string>(stream), {});
    const auto on = std::ranges::find(words, "on");
    if (words.size() > 1 && words[1] == "Rank" && words.end() - on > 1) {
      nodes.insert(on[1]);
      ++ranks;
    }
    // Each half of a row ends with busbw and #wrong.
    if (words.size() < 11 || !parse_integer(words[0]) || !parse_integer(words[1])) continue;
    for (const size_t back : {2, 6}) {
      double rate = 0;
      if (std::istringstream(words[words.size() - back]) >> rate) best = std::max(best, rate);
    }
  }
  if (ranks < 2 || best <= 0) {
    throw bad_input(
        "{} has no bandwidth between two ranks; give all that `braid netbench` prints under a "
        "launcher, without --pairs",
        file.string());
  }
  return {nodes.size() > 1, best * 1e9};
}

}  // namespace braid
