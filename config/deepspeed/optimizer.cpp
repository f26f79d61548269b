#include "config/deepspeed/sections.h"

namespace braid::deepspeed {
namespace {

using namespace std::string_literals;

std::string optimizer_key(const char* name) { return "optimizer.params."s + name; }

// The section describes the whole optimizer. What it leaves out has DeepSpeed's default, and only "auto" is
// the job file's.
template <class Value>
void put_parameter(Ledger& ledger, const char* name, const std::optional<Value>& value,
                   const Value& otherwise) {
  if (!ledger.is_auto(optimizer_key(name))) {
    ledger.put("optimizer."s + name, value.value_or(otherwise), optimizer_key(name));
  }
}

void put_number(Ledger& ledger, const char* name, const Bounds& bounds, double otherwise) {
  put_parameter(ledger, name, ledger.number(optimizer_key(name), bounds), otherwise);
}

void refuse_flag(Ledger& ledger, const char* name, const char* why) {
  if (ledger.flag(optimizer_key(name)) == true) throw ledger.reject(optimizer_key(name), why);
}

void refuse_number(Ledger& ledger, const char* name, const char* why) {
  if (ledger.number(optimizer_key(name), non_negative) > 0) throw ledger.reject(optimizer_key(name), why);
}

// Gives Braid's name for it.
std::string type_of(Ledger& ledger) {
  const std::optional<std::string> type = ledger.word("optimizer.type");
  if (!ledger.has("optimizer.type")) {
    return ledger.in_job("optimizer.type") != nullptr ? ledger.job_word("optimizer.type") : "adamw";
  }
  if (type == "adam" || type == "fusedadam" || type == "deepspeedcpuadam") {
    return ledger.flag(optimizer_key("adam_w_mode")).value_or(true) ? "adamw" : "adam";
  }
  if (type == "lamb" || type == "fusedlamb") return "lamb";
  if (type == "adamw" || type == "sgd") return type.value_or("");
  const bool is_one_bit = type == "onebitadam" || type == "onebitlamb" || type == "zerooneadam";
  throw ledger.reject("optimizer.type",
                      fmt::format(R"({}; use "Adam", "AdamW", "SGD" or "Lamb")",
                                  is_one_bit ? "Braid has no 1-bit optimizers, whose compressed updates make "
                                               "the result depend on the number of ranks"
                                             : "Braid does not have that optimizer"));
}

void translate_sgd(Ledger& ledger) {
  put_number(ledger, "momentum", below_one, 0);
  put_parameter(ledger, "nesterov", ledger.flag(optimizer_key("nesterov")), false);
  refuse_number(ledger, "dampening", "Braid's SGD has no dampening; remove it");
}

void translate_moments(Ledger& ledger) {
  put_parameter(ledger, "betas", ledger.numbers(optimizer_key("betas"), below_one), {0.9, 0.999});
  put_number(ledger, "eps", positive, 1e-8);
  if (const auto corrects = ledger.flag(optimizer_key("bias_correction"));
      corrects || ledger.job().contains("optimizer.bias_correction")) {
    put_parameter(ledger, "bias_correction", corrects, true);
  }
  refuse_flag(ledger, "amsgrad", "Braid does not have AMSGrad; remove it");
  ledger.remove("optimizer.momentum");
  ledger.remove("optimizer.nesterov");
}

void translate_trust(Ledger& ledger) {
  const auto [least, most] = OptimizerConfig().trust_bounds;
  ledger.put("optimizer.trust_bounds",
             std::vector{ledger.number(optimizer_key("min_coeff"), non_negative).value_or(least),
                         ledger.number(optimizer_key("max_coeff"), non_negative).value_or(most)},
             optimizer_key("min_coeff"));
  refuse_flag(ledger, "eps_inside_sqrt", "Braid's Lamb adds eps after the root; remove it");
}

}  // namespace

void translate_optimizer(Ledger& ledger) {
  if (!ledger.has("optimizer.type") && !ledger.has_section("optimizer.params")) return;
  const std::string type = type_of(ledger);
  if (ledger.has("optimizer.type")) ledger.put("optimizer.type", type, "optimizer.type");
  put_number(ledger, "lr", non_negative, 1e-3);
  const bool is_torchs_adamw = type == "adamw" && ledger.flag(optimizer_key("torch_adam")) == true;
  put_number(ledger, "weight_decay", non_negative, is_torchs_adamw ? 0.01 : 0);
  // Where the job file says nothing of decay either, Braid's own default holds, which is for matrices.
  if (!ledger.is_auto(optimizer_key("weight_decay")) ||
      (ledger.in_job("optimizer.weight_decay") != nullptr && ledger.in_job("optimizer.decay") == nullptr)) {
    ledger.put("optimizer.decay", "all"s, optimizer_key("weight_decay"));
  }
  refuse_flag(ledger, "maximize", "Braid only minimises; remove it");
  refuse_number(ledger, "max_grad_norm", "DeepSpeed refuses that too; use gradient_clipping");
  ledger.job_word("optimizer.type") == "sgd" ? translate_sgd(ledger) : translate_moments(ledger);
  if (type == "lamb") translate_trust(ledger);
}

}  // namespace braid::deepspeed
