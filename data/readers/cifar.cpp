#include "data/readers/cifar.h"

#include <algorithm>
#include <cstring>

#include "data/corpus/wrong_format.h"
#include "support/units.h"

namespace braid::data {
namespace {

namespace fs = std::filesystem;

// A record is its labels, a byte each, and then its pixels.
struct CifarLayout {
  const char* name;
  const char* format;
  int64_t labels;
  std::array<int64_t, 2> classes;

  int64_t record_bytes() const { return labels + Images::bytes; }
};

constexpr CifarLayout cifar10 = {.name = "CIFAR-10", .format = "cifar10", .labels = 1, .classes = {10}};
constexpr CifarLayout cifar100 = {
    .name = "CIFAR-100", .format = "cifar100", .labels = 2, .classes = {20, 100}};

class CifarFile final : public Images {
 public:
  CifarFile(const fs::path& path, const CifarLayout& layout, int64_t label)
      : path_(path), file_(path), layout_(layout), label_(label) {}

  int64_t size() const override { return std::ssize(file_.bytes()) / layout_.record_bytes(); }
  int64_t classes() const override { return layout_.classes[label_]; }

  int64_t read(int64_t index, std::span<uint8_t, bytes> pixels) const override {
    if (index < 0 || index >= size()) {
      throw failure("{} has no image {}", path_, index);
    }
    const int64_t offset = index * layout_.record_bytes();
    const auto label = std::to_integer<int64_t>(file_.bytes()[offset + label_]);
    std::memcpy(pixels.data(), &file_.bytes()[offset + layout_.labels], bytes);
    file_.drop_pages();
    if (label < classes()) {
      return label;
    }
    throw bad_input(
        "{}: image {} has the label {} at byte {}, but there are {} classes; check that it is {}, and copy "
        "it again",
        path_, index, label, offset + label_, classes(), layout_.name);
  }

 private:
  std::string path_;
  MappedFile file_;
  CifarLayout layout_;
  int64_t label_;
};

// Whether it is whole records, the first of which have labels that can be.
bool fits(const File& file, const CifarLayout& layout) {
  constexpr int64_t checked = 32;
  if (file.size() % layout.record_bytes() != 0) {
    return false;
  }
  const std::string head = bytes_at(file, 0, checked * layout.record_bytes());
  for (int64_t offset = 0; offset < std::ssize(head); offset += layout.record_bytes()) {
    for (int64_t label = 0; label < layout.labels; ++label) {
      if (static_cast<uint8_t>(head[offset + label]) >= layout.classes[label]) {
        return false;
      }
    }
  }
  return true;
}

// A wrong label in a file that is nothing else is left for `read` to report.
void diagnose(const File& file, DataFormat format, const CifarLayout& layout, const CifarLayout& other) {
  refuse_if_suspect(file, format);
  refuse_if_text(file, format);
  if (fits(file, other)) {
    throw bad_input(R"({} has {}'s records of {} bytes, but data.format is "{}"; set it to "{}")",
                    file.path().string(), other.name, format_count(other.record_bytes()), layout.format,
                    other.format);
  }
  if (file.size() % layout.record_bytes() == 0) {
    return;
  }
  throw bad_input(
      R"({} ends at byte {}, within image {}, as {}'s records are {} bytes each; copy it again from the "binary )"
      R"(version")",
      file.path().string(), format_count(file.size()), file.size() / layout.record_bytes(), layout.name,
      format_count(layout.record_bytes()));
}

}  // namespace

std::shared_ptr<const Images> open_cifar(const fs::path& path, const CorpusConfig& config) {
  const bool is_ten = config.format == DataFormat::cifar10;
  if (is_ten && config.coarse_labels) {
    throw bad_input("data.coarse_labels is true, but only CIFAR-100 has coarse labels; remove it");
  }
  const CifarLayout& layout = is_ten ? cifar10 : cifar100;
  const File file(path, File::Mode::read);
  refuse_if_wrong_format(file, config.format);
  if (!fits(file, layout)) {
    diagnose(file, config.format, layout, is_ten ? cifar100 : cifar10);
  }
  return std::make_shared<CifarFile>(path, layout, config.coarse_labels ? 0 : layout.labels - 1);
}

}  // namespace braid::data
