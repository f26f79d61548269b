#include "support/options.h"

#include "support/error.h"

namespace braid {
namespace {

template <class Type>
const Type& find(const Options& options, const std::string& key, const char* type) {
  const auto entry = options.values.find(key);
  const Type* value = entry != options.values.end() ? std::get_if<Type>(&entry->second) : nullptr;
  if (value == nullptr) {
    throw failure("the program reads the key {} as {}, but has not declared it so", key, type);
  }
  return *value;
}

}  // namespace

bool Options::flag(const std::string& key) const { return find<bool>(*this, key, "a flag"); }

int64_t Options::integer(const std::string& key) const { return find<int64_t>(*this, key, "an integer"); }

double Options::number(const std::string& key) const { return find<double>(*this, key, "a real number"); }

const std::string& Options::text(const std::string& key) const {
  return find<std::string>(*this, key, "text");
}

const std::filesystem::path& Options::path(const std::string& key) const {
  return find<std::filesystem::path>(*this, key, "a path");
}

}  // namespace braid
