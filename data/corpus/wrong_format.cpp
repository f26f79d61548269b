#include "data/corpus/wrong_format.h"

#include <algorithm>
#include <set>

#include "data/corpus/text_stream.h"
#include "support/encoding.h"

namespace braid {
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

struct Likeness {
  std::string kind;
  std::string way_out;
  bool is_certain = false;  ///< More speaks for it than a few bytes that could be chance.
};

bool is_cifar(DataFormat format) { return format == DataFormat::cifar10 || format == DataFormat::cifar100; }

bool is_printable(char byte) {
  return static_cast<uint8_t>(byte) >= ' ' || byte == '\n' || byte == '\r' || byte == '\t';
}

bool looks_like_text(std::string_view head) {
  return std::ranges::all_of(head, is_printable) && head.find_first_of(" \n") != std::string_view::npos &&
         valid_utf8_length(head) + most_character_bytes > head.size();
}

// The way out of a container that only Python's libraries read.
std::string export_advice(DataFormat format) {
  if (is_cifar(format)) {
    return fmt::format(R"(get the "binary version", cifar-{}-binary.tar.gz, and unpack it)",
                       format == DataFormat::cifar10 ? 10 : 100);
  }
  if (format == DataFormat::text || has_records(format)) {
    return "write its text out as JSON Lines, Parquet or CSV";
  }
  return R"(write its ids out bare, as `array.tofile` does, and set data.format = "tokens" and data.dtype)";
}

std::optional<Likeness> compressed_likeness(const Sample& sample) {
  if (sample.starts("\x1F\x8B\x08") && sample.has_at(8, "\0\2\4"sv)) {
    return Likeness{"a gzip file", "unpack it with gunzip, or with `tar xf` if it is an archive",
                    sample.is_named({".gz", ".tgz"})};
  }
  if (sample.starts("\x28\xB5\x2F\xFD")) {
    return Likeness{"a zstd file", "unpack it with unzstd", sample.is_named({".zst", ".zstd"})};
  }
  if (sample.starts("\xFD\x37zXZ\0"sv)) {
    return Likeness{"an xz file", "unpack it with unxz", sample.tail.ends_with("YZ")};
  }
  if (sample.starts("BZh") && sample.head.find("1AY&SY") == 4) {
    return Likeness{"a bzip2 file", "unpack it with bunzip2", true};
  }
  return std::nullopt;
}

std::optional<Likeness> container_likeness(const Sample& sample, const std::string& advice) {
  if (sample.starts("\x80") && sample.has_at(1, "\2\3\4\5") && sample.has_at(2, "}](c\x8A\x95") &&
      (sample.tail.ends_with('.') || sample.has_at(2, "}\x8A\x95"))) {
    return Likeness{"a Python pickle", advice, sample.is_named({".pkl", ".pickle", ".pt", ".pth"})};
  }
  if (sample.starts("\x93NUMPY")) {
    return Likeness{"a NumPy .npy file", advice, sample.head.find("'descr'") != std::string::npos};
  }
  if (sample.starts("PK\3\4")) {
    return Likeness{"a zip archive, such as Excel, torch.save and numpy.savez write",
                    "unzip it, or " + advice, sample.tail.find("PK\5\6") != std::string::npos};
  }
  if (sample.starts("PAR1") && (sample.has_at(4, "\x15") || sample.tail.ends_with("PAR1"))) {
    return Likeness{"a Parquet file", R"(for its text, set data.format = "parquet")",
                    sample.tail.ends_with("PAR1")};
  }
  if (sample.starts("ARROW1\0\0"sv)) {
    return Likeness{"an Arrow file", R"(for its text, set data.format = "arrow")",
                    sample.tail.ends_with("ARROW1")};
  }
  if (sample.starts("\xFF\xFF\xFF\xFF") && sample.is_named({".arrow"})) {
    return Likeness{"an Arrow file", R"(for its text, set data.format = "arrow")", true};
  }
  return std::nullopt;
}

std::optional<Likeness> likeness_of(const Sample& sample, DataFormat format) {
  if (sample.starts("version https://git-lfs.github.com/spec/")) {
    return Likeness{"a Git LFS pointer", "fetch the file itself with `git lfs pull`", true};
  }
  if (sample.starts("MMIDIDX\0\0"sv)) {
    return Likeness{"a Megatron index", R"(set data.format = "megatron")", true};
  }
  if (auto likeness = compressed_likeness(sample)) {
    return likeness;
  }
  if (auto likeness = container_likeness(sample, export_advice(format))) {
    return likeness;
  }
  if (Encoding(sample.head).is_utf16 && format != DataFormat::text && !has_records(format)) {
    return Likeness{"UTF-16 text", R"(set data.format = "text")"};
  }
  if (format == DataFormat::text && sample.head.size() >= 16 &&
      2 * std::ranges::count(sample.head, '\0') == std::ssize(sample.head)) {
    return Likeness{"made of 16-bit units, as tokens and UTF-16 are",
                    R"(save it as UTF-8, or set data.format = "tokens")"};
  }
  return std::nullopt;
}

Error mistyped(const File& file, DataFormat format, const Likeness& likeness) {
  return bad_input(R"({} is {}, to judge by its first bytes, but data.format is "{}"; {})",
                   file.path().string(), likeness.kind, format_name(format), likeness.way_out);
}

}  // namespace

void refuse_if_mistyped(const File& file, DataFormat format) {
  if (file.size() == 0) {
    throw bad_input("{} is too short: it is empty, with 0 {}; copy or make it again, or leave it out",
                    file.path().string(), is_cifar(format) ? "images" : "tokens");
  }
  const auto likeness = likeness_of(Sample(file), format);
  if (likeness && likeness->is_certain) {
    throw mistyped(file, format, *likeness);
  }
}

void refuse_if_suspect(const File& file, DataFormat format) {
  refuse_if_mistyped(file, format);
  if (const auto likeness = likeness_of(Sample(file), format)) {
    throw mistyped(file, format, *likeness);
  }
}

void refuse_if_text(const File& file, DataFormat format) {
  const Sample sample(file);
  const std::set<char> letters(sample.head.begin(), sample.head.end());
  if (sample.head.size() < 32 || letters.size() < 8 || !looks_like_text(sample.head)) {
    return;
  }
  if (is_cifar(format)) {
    throw mistyped(file, format, {"text", "name the download's .bin files alone"});
  }
  const char* fitting = sample.starts("{") ? "jsonl" : "text";
  throw mistyped(file, format, {"text", fmt::format(R"(set data.format = "{}")", fitting)});
}

}  // namespace braid
