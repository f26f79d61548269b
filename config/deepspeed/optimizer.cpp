// DeepSpeed's "optimizer" section.
#include "config/deepspeed/sections.h"

namespace braid::config::deepspeed {
namespace {

using namespace std::string_literals;

std::string optimizer_key(const char* name) { return "optimizer.params."s + name; }

// The section describes the whole optimizer. What it leaves out has DeepSpeed's default, and only "auto"
// defers to the job file.
template <class Value>
void put_parameter(ConfigTranslator& translator, const char* name, const std::optional<Value>& value,
                   const Value& fallback) {
  if (!translator.is_auto(optimizer_key(name))) {
    translator.put("optimizer."s + name, value.value_or(fallback), optimizer_key(name));
  }
}

void put_number(ConfigTranslator& translator, const char* name, const Bounds& bounds, double fallback) {
  put_parameter(translator, name, translator.number(optimizer_key(name), bounds), fallback);
}

void refuse_flag(ConfigTranslator& translator, const char* name, const char* why) {
  if (translator.flag(optimizer_key(name)) == true) {
    throw translator.reject(optimizer_key(name), why);
  }
}

void refuse_number(ConfigTranslator& translator, const char* name, const char* why) {
  if (translator.number(optimizer_key(name), non_negative) > 0) {
    throw translator.reject(optimizer_key(name), why);
  }
}

// Braid's name for the optimizer.
std::string type_of(ConfigTranslator& translator) {
  const std::optional<std::string> type = translator.word("optimizer.type");
  if (!translator.has("optimizer.type")) {
    return translator.in_job("optimizer.type") != nullptr ? translator.job_word("optimizer.type") : "adamw";
  }
  if (type == "adam" || type == "fusedadam" || type == "deepspeedcpuadam") {
    return translator.flag(optimizer_key("adam_w_mode")).value_or(true) ? "adamw" : "adam";
  }
  if (type == "lamb" || type == "fusedlamb") {
    return "lamb";
  }
  if (type == "adamw" || type == "sgd") {
    return type.value_or("");
  }
  const bool is_one_bit = type == "onebitadam" || type == "onebitlamb" || type == "zerooneadam";
  throw translator.reject(
      "optimizer.type",
      fmt::format(R"({}; use "Adam", "AdamW", "SGD" or "Lamb")",
                  is_one_bit ? "Braid has no 1-bit optimizers, whose compressed updates make "
                               "the result depend on the number of ranks"
                             : "Braid does not have that optimizer"));
}

void translate_sgd(ConfigTranslator& translator) {
  put_number(translator, "momentum", below_one, 0);
  put_parameter(translator, "nesterov", translator.flag(optimizer_key("nesterov")), false);
  refuse_number(translator, "dampening", "Braid's SGD has no dampening; remove it");
}

void translate_adam(ConfigTranslator& translator) {
  put_parameter(translator, "betas", translator.numbers(optimizer_key("betas"), below_one), {0.9, 0.999});
  put_number(translator, "eps", positive, 1e-8);
  if (const auto corrects = translator.flag(optimizer_key("bias_correction"));
      corrects || translator.job().contains("optimizer.bias_correction")) {
    put_parameter(translator, "bias_correction", corrects, true);
  }
  refuse_flag(translator, "amsgrad", "Braid does not have AMSGrad; remove it");
  translator.remove("optimizer.momentum");
  translator.remove("optimizer.nesterov");
}

void translate_lamb(ConfigTranslator& translator) {
  const auto [least, most] = OptimizerConfig().trust_bounds;
  translator.put("optimizer.trust_bounds",
                 std::vector{translator.number(optimizer_key("min_coeff"), non_negative).value_or(least),
                             translator.number(optimizer_key("max_coeff"), non_negative).value_or(most)},
                 optimizer_key("min_coeff"));
  refuse_flag(translator, "eps_inside_sqrt", "Braid's Lamb adds eps after the root; remove it");
}

}  // namespace

void translate_optimizer(ConfigTranslator& translator) {
  if (!translator.has("optimizer.type") && !translator.has_section("optimizer.params")) {
    return;
  }
  const std::string type = type_of(translator);
  if (translator.has("optimizer.type")) {
    translator.put("optimizer.type", type, "optimizer.type");
  }
  put_number(translator, "lr", non_negative, 1e-3);
  const bool is_torch_adamw = type == "adamw" && translator.flag(optimizer_key("torch_adam")) == true;
  put_number(translator, "weight_decay", non_negative, is_torch_adamw ? 0.01 : 0);
  // Where the job file says nothing of decay either, Braid's own default holds, which is for matrices.
  if (!translator.is_auto(optimizer_key("weight_decay")) ||
      (translator.in_job("optimizer.weight_decay") != nullptr &&
       translator.in_job("optimizer.decay") == nullptr)) {
    translator.put("optimizer.decay", "all"s, optimizer_key("weight_decay"));
  }
  refuse_flag(translator, "maximize", "Braid only minimises; remove it");
  refuse_number(translator, "max_grad_norm", "DeepSpeed refuses that too; use gradient_clipping");
  if (translator.job_word("optimizer.type") == "sgd") {
    translate_sgd(translator);
  } else {
    translate_adam(translator);
  }
  if (type == "lamb") {
    translate_lamb(translator);
  }
}

}  // namespace braid::config::deepspeed
