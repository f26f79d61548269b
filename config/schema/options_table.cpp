#include "config/schema/options_table.h"

#include "data/corpus/downloads.h"

namespace braid::config {

Options read_options(const Section& section, Options declared) {
  for (auto& [key, value] : declared.values) {
    if (!section.has(key)) {
      continue;
    }
    if (auto* flag = std::get_if<bool>(&value)) {
      *flag = section.required(key, section.flag(key));
    }
    if (auto* integer = std::get_if<int64_t>(&value)) {
      *integer = section.required(key, section.integer(key, INT32_MIN, INT64_MAX));
    }
    if (auto* real = std::get_if<double>(&value)) {
      *real = section.required(key, section.number(key, {-largest_number, largest_number}));
    }
    if (auto* text = std::get_if<std::string>(&value)) {
      *text = section.required(key, section.text(key));
    }
    if (auto* path = std::get_if<std::filesystem::path>(&value)) {
      *path = data::local_data(section.required(key, section.path(key)), /*takes_folders=*/true);
    }
  }
  return declared;
}

std::map<std::string, std::string> option_settings(const Options& options, const std::string& prefix) {
  std::map<std::string, std::string> all;
  for (const auto& [key, value] : options.values) {
    std::visit(
        [&, &name = key]<class Type>(const Type& given) {
          if constexpr (std::is_same_v<Type, std::filesystem::path>) {
            if (!given.empty()) {
              all[prefix + name] = fmt::format("{:?}", std::filesystem::absolute(given).string());
            }
          } else if constexpr (std::is_same_v<Type, std::string>) {
            all[prefix + name] = fmt::format("{:?}", given);
          } else {
            all[prefix + name] = fmt::to_string(given);
          }
        },
        value);
  }
  return all;
}

}  // namespace braid::config
