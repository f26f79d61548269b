#include "runtime/metrics/tensorboard.h"

#include <fmt/format.h>

#include <bit>
#include <chrono>

#include "runtime/metrics/jsonl.h"
#include "runtime/metrics/metrics_log.h"
#include "support/machine.h"
#include "support/text.h"

namespace braid::runtime {
namespace {

// The numbers of the fields, in TensorBoard's event.proto and summary.proto.
enum EventField { wall_time = 1, step_number = 2, file_version = 3, summary = 5, session_log = 7 };
constexpr int summary_value = 1;
constexpr int value_tag = 1;
constexpr int value_scalar = 2;
constexpr int session_status = 1;
constexpr uint64_t session_start = 1;

template <class Number>
std::string raw_bytes(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof(number)};
}

std::string varint(uint64_t number) {
  std::string bytes;
  for (; number >= 128; number /= 128) {
    bytes += static_cast<char>(128 + number % 128);
  }
  return bytes + static_cast<char>(number);
}

std::string key(int field, int wire_type) { return varint(field * 8 + wire_type); }
std::string encoded(int field, uint64_t number) { return key(field, 0) + varint(number); }
std::string encoded(int field, double number) { return key(field, 1) + raw_bytes(number); }
std::string encoded(int field, const std::string& bytes) {
  return key(field, 2) + varint(bytes.size()) + bytes;
}
std::string encoded(int field, float number) { return key(field, 5) + raw_bytes(number); }

// CRC-32C, masked as TFRecord does.
std::string with_check(const std::string& bytes) {
  uint32_t sum = UINT32_MAX;
  for (const char byte : bytes) {
    sum ^= static_cast<unsigned char>(byte);
    for (int bit = 0; bit < 8; ++bit) {
      sum = (sum >> 1) ^ (sum % 2 * 0x82F63B78U);
    }
  }
  return bytes + raw_bytes<uint32_t>(std::rotr(~sum, 15) + 0xA282EAD8U);
}

std::string record(double time, int64_t step, const std::string& content) {
  const std::string event =
      encoded(wall_time, time) + encoded(step_number, static_cast<uint64_t>(step)) + content;
  return with_check(raw_bytes<uint64_t>(event.size())) + with_check(event);
}

void add_scalars(const std::string& prefix, const JsonValue& record, std::initializer_list<const char*> keys,
                 NamedMetrics& scalars) {
  for (const char* name : keys) {
    if (record[name].is_number()) {
      scalars.emplace_back(prefix + name, record[name].number());
    }
  }
  for (const auto& [name, value] : named_metrics_in(record)) {
    scalars.emplace_back(prefix + name, value);
  }
}

NamedMetrics validation_scalars(const LoggedEvent& event) {
  const auto keys = {"loss", "perplexity", "accuracy"};
  NamedMetrics scalars;
  add_scalars("validation/", event.fields, keys, scalars);
  if (const std::vector<JsonValue> sources = event.sources(); sources.size() > 1) {
    for (const JsonValue& source : sources) {
      add_scalars(fmt::format("validation/source_{}/", source["source"].dump()), source, keys, scalars);
    }
  }
  return scalars;
}

NamedMetrics scalars_of(const LoggedEvent& event) {
  if (event.kind != "step") {
    return event.kind == "eval" ? validation_scalars(event) : NamedMetrics();
  }
  const double seconds = event.number("seconds");
  NamedMetrics scalars = {{"speed/step_seconds", seconds},
                          {"speed/samples_per_second", event.number("samples") / seconds},
                          {"speed/tokens_per_second", event.tokens() / seconds},
                          {"machines/ranks", event.number("world")},
                          {"machines/peak_bytes", event.number("peak_bytes")}};
  add_scalars("train/", event.fields, {"loss", "grad_norm", "lr", "epoch", "loss_scale"}, scalars);
  return scalars;
}

double now() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace

std::string new_event_file_name() { return fmt::format("events.out.tfevents.{:.6f}.{}", now(), random_id()); }

std::string event_file_header() {
  return record(now(), 0, encoded(file_version, std::string("brain.Event:2")));
}

std::string event_records(std::string_view lines) {
  std::string records;
  for (const std::string& line : split_at(lines, "\n")) {
    const LoggedEvent event(line);
    const bool is_first_evaluation = event.kind == "eval" && event.step == 0;
    if (event.kind == "plan" || is_first_evaluation) {
      records += record(event.number("time"), is_first_evaluation ? 0 : event.step + 1,
                        encoded(session_log, encoded(session_status, session_start)));
    }
    std::string values;
    for (const auto& [tag, value] : scalars_of(event)) {
      if (!std::isfinite(value)) {
        continue;
      }
      values +=
          encoded(summary_value, encoded(value_tag, tag) + encoded(value_scalar, static_cast<float>(value)));
    }
    if (!values.empty()) {
      records += record(event.number("time"), event.step, encoded(summary, values));
    }
  }
  return records;
}

}  // namespace braid::runtime
