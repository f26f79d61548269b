#include "data/corpus/wrong_format.h"

#include <algorithm>
#include <set>

#include "data/corpus/text_stream.h"
#include "support/encoding.h"

namespace braid::data {
namespace {

using namespace std::string_view_literals;

struct Sample {
  std::string head;
  std::string tail;
  std::string extension;

  explicit Sample(const File& file)
      : head(bytes_at(file, 0, 4096)),
        tail(bytes_at(file, std::max<int64_t>(0, file.size() - 128), 128)),
        extension(file.path().extension()) {}

  bool starts(std::string_view magic) const { return head.starts_with(magic); }
  bool has_at(size_t offset, std::string_view choices) const {
    return offset < head.size() && choices.find(head[offset]) != std::string_view::npos;
  }
  bool is_named(std::initializer_list<std::string_view> extensions) const {
    return std::ranges::find(extensions, extension) != extensions.end();
  }
};

struct FormatGuess {
  std::string kind;
  std::string advice;
  bool is_certain = false;  ///< There is more evidence than a few magic bytes.
};

bool is_cifar(DataFormat format) { return format == DataFormat::cifar10 || format == DataFormat::cifar100; }

bool is_printable(char byte) {
  return static_cast<uint8_t>(byte) >= ' ' || byte == '\n' || byte == '\r' || byte == '\t';
}

bool looks_like_text(std::string_view head) {
  return std::ranges::all_of(head, is_printable) && head.find_first_of(" \n") != std::string_view::npos &&
         valid_utf8_length(head) + max_character_bytes > head.size();
}

// The advice for a container that only Python's libraries read.
std::string export_advice(DataFormat format) {
  if (is_cifar(format)) {
    return fmt::format(R"(get the "binary version", cifar-{}-binary.tar.gz, and unpack it)",
                       format == DataFormat::cifar10 ? 10 : 100);
  }
  if (has_text(format)) {
    return "write its text out as JSON Lines, Parquet or CSV";
  }
  return R"(write its ids out bare, as `array.tofile` does, and set data.format = "tokens" and data.dtype)";
}

std::optional<FormatGuess> guess_compression(const Sample& sample) {
  if (sample.starts("\x1F\x8B\x08") && sample.has_at(8, "\0\2\4"sv)) {
    return FormatGuess{"a gzip file", "unpack it with gunzip, or with `tar xf` if it is an archive",
                       sample.is_named({".gz", ".tgz"})};
  }
  if (sample.starts("\x28\xB5\x2F\xFD")) {
    return FormatGuess{"a zstd file", "unpack it with unzstd", sample.is_named({".zst", ".zstd"})};
  }
  if (sample.starts("\xFD\x37zXZ\0"sv)) {
    return FormatGuess{"an xz file", "unpack it with unxz", sample.tail.ends_with("YZ")};
  }
  if (sample.starts("BZh") && sample.head.find("1AY&SY") == 4) {
    return FormatGuess{"a bzip2 file", "unpack it with bunzip2", true};
  }
  return std::nullopt;
}

std::optional<FormatGuess> guess_container(const Sample& sample, const std::string& advice) {
  if (sample.starts("\x80") && sample.has_at(1, "\2\3\4\5") && sample.has_at(2, "}](c\x8A\x95") &&
      (sample.tail.ends_with('.') || sample.has_at(2, "}\x8A\x95"))) {
    return FormatGuess{"a Python pickle", advice, sample.is_named({".pkl", ".pickle", ".pt", ".pth"})};
  }
  if (sample.starts("\x93NUMPY")) {
    return FormatGuess{"a NumPy .npy file", advice, sample.head.find("'descr'") != std::string::npos};
  }
  if (sample.starts("PK\3\4")) {
    return FormatGuess{"a zip archive, such as Excel, torch.save and numpy.savez write",
                       "unzip it, or " + advice, sample.tail.find("PK\5\6") != std::string::npos};
  }
  if (sample.starts("PAR1") && (sample.has_at(4, "\x15") || sample.tail.ends_with("PAR1"))) {
    return FormatGuess{"a Parquet file", R"(for its text, set data.format = "parquet")",
                       sample.tail.ends_with("PAR1")};
  }
  if (sample.starts("ARROW1\0\0"sv)) {
    return FormatGuess{"an Arrow file", R"(for its text, set data.format = "arrow")",
                       sample.tail.ends_with("ARROW1")};
  }
  if (sample.starts("\xFF\xFF\xFF\xFF") && sample.is_named({".arrow"})) {
    return FormatGuess{"an Arrow file", R"(for its text, set data.format = "arrow")", true};
  }
  return std::nullopt;
}

std::optional<FormatGuess> guess_format(const Sample& sample, DataFormat format) {
  if (sample.starts("version https://git-lfs.github.com/spec/")) {
    return FormatGuess{"a Git LFS pointer", "fetch the file itself with `git lfs pull`", true};
  }
  if (sample.starts("MMIDIDX\0\0"sv)) {
    return FormatGuess{"a Megatron index", R"(set data.format = "megatron")", true};
  }
  if (auto guess = guess_compression(sample)) {
    return guess;
  }
  if (auto guess = guess_container(sample, export_advice(format))) {
    return guess;
  }
  if (Encoding(sample.head).is_utf16 && !has_text(format)) {
    return FormatGuess{"UTF-16 text", R"(set data.format = "text")"};
  }
  if (format == DataFormat::text && sample.head.size() >= 16 &&
      2 * std::ranges::count(sample.head, '\0') == std::ssize(sample.head)) {
    return FormatGuess{"made of 16-bit units, as tokens and UTF-16 are",
                       R"(save it as UTF-8, or set data.format = "tokens")"};
  }
  return std::nullopt;
}

Error wrong_format_error(const File& file, DataFormat format, const FormatGuess& guess) {
  return bad_input(R"({} is {}, to judge by its first bytes, but data.format is "{}"; {})",
                   file.path().string(), guess.kind, format_name(format), guess.advice);
}

}  // namespace

void refuse_if_wrong_format(const File& file, DataFormat format) {
  if (file.size() == 0) {
    throw bad_input("{} is too short: it is empty, with 0 {}; copy or make it again, or leave it out",
                    file.path().string(), is_cifar(format) ? "images" : "tokens");
  }
  const auto guess = guess_format(Sample(file), format);
  if (guess && guess->is_certain) {
    throw wrong_format_error(file, format, *guess);
  }
}

void refuse_if_suspect(const File& file, DataFormat format) {
  refuse_if_wrong_format(file, format);
  if (const auto guess = guess_format(Sample(file), format)) {
    throw wrong_format_error(file, format, *guess);
  }
}

void refuse_if_text(const File& file, DataFormat format) {
  const Sample sample(file);
  const std::set<char> letters(sample.head.begin(), sample.head.end());
  if (sample.head.size() < 32 || letters.size() < 8 || !looks_like_text(sample.head)) {
    return;
  }
  if (is_cifar(format)) {
    throw wrong_format_error(file, format, {"text", "name the download's .bin files alone"});
  }
  const char* fitting = sample.starts("{") ? "jsonl" : "text";
  throw wrong_format_error(file, format, {"text", fmt::format(R"(set data.format = "{}")", fitting)});
}

}  // namespace braid::data
