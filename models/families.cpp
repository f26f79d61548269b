#include "models/families.h"

#include <map>

#include "parallel/model.h"

namespace braid {
namespace {

const auto& families() {
  static const std::map<std::string, decltype(&gpt2)> builders = {{"gpt2", &gpt2}, {"llama", &llama}};
  return builders;
}

}  // namespace

std::vector<std::string> family_names() {
  std::vector<std::string> names;
  for (const auto& [name, builder] : families()) names.push_back(name);
  return names;
}

std::unique_ptr<Model> build_model(const ModelConfig& config, Precision precision) {
  return families().at(config.family)(config, precision);
}

}  // namespace braid
