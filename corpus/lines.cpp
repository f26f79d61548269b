#include "corpus/lines.h"

#include <algorithm>

#include "corpus/mistyped.h"
#include "corpus/utf8.h"
#include "support/units.h"

namespace braid {
namespace {

constexpr int64_t block_bytes = 256 * kibibyte;
constexpr int64_t most_line_bytes = 32 * mebibyte;
constexpr std::string_view blanks = " \t\r\n";

// Any line may have one, as files are often joined with `cat`.
std::string_view without_mark(std::string_view text) {
  return text.substr(text.starts_with(byte_order_mark) ? byte_order_mark.size() : 0);
}

void refuse_if_array(const File& file) {
  const std::string head = bytes_at(file, 0, 4096);
  const std::string_view text = without_mark(head);
  const size_t first = text.find_first_not_of(blanks);
  if (first == std::string_view::npos || text[first] != '[') return;
  TextPlace place;
  place.advance_over(text.substr(0, first));
  throw bad_input(
      "{}:{}:{}: the file starts a JSON array, but JSON Lines has one object on each line; convert it with "
      "`jq -c '.[]'`",
      file.path().string(), place.line, place.column);
}

}  // namespace

std::vector<Line> LineBlock::lines() const {
  std::vector<Line> found;
  std::string_view rest = text;
  for (int64_t number = first_line; !rest.empty(); ++number) {
    const size_t length = std::min(rest.find('\n'), rest.size());
    const std::string_view line = without_mark(rest.substr(0, length));
    const size_t last = line.find_last_not_of(blanks);
    if (last != std::string_view::npos) found.push_back({path, number, line.substr(0, last + 1)});
    rest.remove_prefix(std::min(length + 1, rest.size()));
  }
  return found;
}

std::optional<LineBlock> BlockReader::next() {
  if (index_ == files_.size()) return std::nullopt;
  const File file(files_[index_], File::Mode::read);
  if (offset_ == 0) refuse_if_array(file);
  LineBlock block{file.path(), line_};
  while (true) {
    const std::string more = bytes_at(file, offset_, block_bytes);
    if (std::ssize(more) < block_bytes) {
      block.text += more;
      ++index_;
      offset_ = 0;
      line_ = 1;
      return block;
    }
    const size_t newline = more.rfind('\n');
    const size_t taken = newline == std::string::npos ? more.size() : newline + 1;
    block.text.append(more, 0, taken);
    offset_ += static_cast<int64_t>(taken);
    if (newline != std::string::npos) break;
    if (std::ssize(block.text) > most_line_bytes) {
      throw bad_input(
          "{}:{}: the line is over the limit of {}; put each record on a line of its own, and split long "
          "ones",
          file.path().string(), line_, format_bytes(most_line_bytes));
    }
  }
  line_ += std::ranges::count(block.text, '\n');
  return block;
}

}  // namespace braid
