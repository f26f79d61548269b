#include "models/key.h"

namespace braid::models {

ModelField::ModelField(const std::string& option)
    : read_([option](const ModelConfig& config) {
        const auto found = config.options.values.find(option);
        if (found == config.options.values.end()) {
          return ModelValue();
        }
        return std::visit([](const auto& value) { return ModelValue(value); }, found->second);
      }),
      write_([option](ModelConfig& config, const ModelValue& value) {
        std::visit(
            [&]<class Type>(const Type& given) {
              if constexpr (std::is_constructible_v<Options::Value, Type>) {
                config.options.values[option] = given;
              } else {
                config.options.values.erase(option);
              }
            },
            value);
      }) {}

}  // namespace braid::models
