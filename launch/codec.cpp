// The wire format of every message. To add a field, list it here, and raise `protocol_version`.
#include "launch/net/codec.h"

#include <nlohmann/json.hpp>

#include "launch/agent/agent_config.h"
#include "support/error.h"
#include "support/health.h"

// An empty optional is nil.
template <class Type>
struct nlohmann::adl_serializer<std::optional<Type>> {
  static void to_json(json& target, const std::optional<Type>& value) {
    target = value ? json(*value) : json(nullptr);
  }

  static void from_json(const json& source, std::optional<Type>& value) {
    value = source.is_null() ? std::nullopt : std::optional(source.get<Type>());
  }
};

// A variant is an array of its index and its value.
template <class... Types>
struct nlohmann::adl_serializer<std::variant<Types...>> {
  static void to_json(json& target, const std::variant<Types...>& value) {
    target = json::array();
    target.push_back(value.index());
    std::visit([&](const auto& alternative) { target.push_back(json(alternative)); }, value);
  }

  template <size_t index = 0>
  static void from_json(const json& source, std::variant<Types...>& value) {
    if constexpr (index == sizeof...(Types)) {
      throw braid::failure("a message is of an unknown kind");
    } else if (source.at(0) == index) {
      source.at(1).get_to(value.template emplace<index>());
    } else {
      from_json<index + 1>(source, value);
    }
  }
};

// Serialises a struct as a map of its fields. The structured binding does not compile if one is left out.
#define BRAID_MESSAGE_FIELDS(Type, ...)                           \
  NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Type, __VA_ARGS__)           \
  inline void require_every_field_is_listed(const Type& record) { \
    [[maybe_unused]] const auto& [__VA_ARGS__] = record;          \
  }

// Parts of messages.
namespace braid {

BRAID_MESSAGE_FIELDS(Generation, number, id, reason, lineage, ancestors, job_has_begun, saved_step, run,
                     trained_nodes, leaving_nodes, uploads, first_ranks)
BRAID_MESSAGE_FIELDS(Heartbeat, marks, is_waiting, has_begun, saved_step, run, activity, awaited)
BRAID_MESSAGE_FIELDS(Diagnosis, subject, found, level, remedy)

}  // namespace braid

namespace braid::launch {

BRAID_MESSAGE_FIELDS(Endpoint, host, port)
BRAID_MESSAGE_FIELDS(Interface, address, name, is_up)

// Between agents and their coordinator.
BRAID_MESSAGE_FIELDS(Node, name, id, endpoint, node_rank)
BRAID_MESSAGE_FIELDS(LaunchPolicy, min_nodes, max_nodes, max_restarts, wait_seconds, heartbeat_seconds,
                     stuck_seconds)
BRAID_MESSAGE_FIELDS(JobTraits, identity, can_resume, is_node_local, has_bucket, data_files)
BRAID_MESSAGE_FIELDS(JobHistory, policy, last, traits, state_holders, spares, restarts, failures, stop_signal)
BRAID_MESSAGE_FIELDS(WorkerOutcome, kind, status, message, is_agreed, is_hang)
BRAID_MESSAGE_FIELDS(StallLocation, rank, activity, is_waiting, awaited)
BRAID_MESSAGE_FIELDS(Shutdown, kind, status, message)
BRAID_MESSAGE_FIELDS(StandbyWorkers, id, traits, addresses, was_given_files)
BRAID_MESSAGE_FIELDS(AgentReport, node, history, standby, startup_failure, is_leaving, stop_signal,
                     generation, is_working, has_begun, is_stalled, outcomes, stall_locations)
BRAID_MESSAGE_FIELDS(CoordinatorView, history, running, halt_signal)
BRAID_MESSAGE_FIELDS(StartOrder, generation, standby, first_rank, addresses)
BRAID_MESSAGE_FIELDS(Notice, text, is_relayed)
BRAID_MESSAGE_FIELDS(ElectionPriority, holds_lease, is_training, saved_step, generation, node, job)
BRAID_MESSAGE_FIELDS(Redirect, coordinator)

// Between an agent and its workers.
BRAID_MESSAGE_FIELDS(WorkerConfig, interface, is_node_leader, rank_counts, job_texts, data_files)
BRAID_MESSAGE_FIELDS(PreflightResult, traits, log_folder, job_texts, withheld)
BRAID_MESSAGE_FIELDS(Readiness, findings, address)
BRAID_MESSAGE_FIELDS(RankAssignment, generation, rank, addresses)
BRAID_MESSAGE_FIELDS(Signal, number)

// Between a console and its agents.
BRAID_MESSAGE_FIELDS(AgentConfig, command, variables, slots, devices, rank_counts, is_on_terminal, history,
                     node, hosts, seeds, token, rendezvous, may_create_job, may_change_port, directory)
static void to_json(nlohmann::json& json, const Leave& /*no fields*/) { json = nullptr; }
static void from_json(const nlohmann::json& /*json*/, Leave& /*no fields*/) {}

// Between ranks under srun and torchrun.
BRAID_MESSAGE_FIELDS(HostContact, endpoint, token)
BRAID_MESSAGE_FIELDS(RankRegistration, rank, address)
BRAID_MESSAGE_FIELDS(RankTable, host_rank, addresses)

namespace {

// Builds the value that the library's parser reads, and stops it if the nesting gets too deep. `from_msgpack`
// has no such limit, and would overflow the stack.
class MessageBuilder final : public nlohmann::json::json_sax_t {
 public:
  using Value = nlohmann::json;

  explicit MessageBuilder(Value& root) : slot_(&root) {}

  bool null() override { return store(nullptr); }
  bool boolean(bool value) override { return store(value); }
  bool number_integer(number_integer_t value) override { return store(value); }
  bool number_unsigned(number_unsigned_t value) override { return store(value); }
  bool number_float(number_float_t value, const string_t& /*text*/) override { return store(value); }
  bool string(string_t& value) override { return store(value); }
  bool binary(binary_t& /*value*/) override { return false; }

  bool start_object(size_t /*size*/) override { return open(Value::value_t::object); }
  bool start_array(size_t /*size*/) override { return open(Value::value_t::array); }
  bool end_object() override { return close(); }
  bool end_array() override { return close(); }
  bool key(string_t& name) override {
    slot_ = &(*containers_.back())[name];
    return true;
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const Value::exception& /*error*/) override {
    return false;
  }

 private:
  static constexpr size_t max_depth = 32;

  bool store(Value value) {
    if (!containers_.empty() && containers_.back()->is_array()) {
      slot_ = &containers_.back()->emplace_back();
    }
    *slot_ = std::move(value);
    return true;
  }

  bool open(Value::value_t type) {
    store(type);
    containers_.push_back(slot_);
    return containers_.size() <= max_depth;
  }

  bool close() {
    containers_.pop_back();
    return true;
  }

  Value* slot_;  // Where the next value goes, unless it is an element of an array.
  std::vector<Value*> containers_;
};

nlohmann::json parse_message(std::string_view bytes) {
  nlohmann::json message;
  MessageBuilder builder(message);
  if (!nlohmann::json::sax_parse(bytes, &builder, nlohmann::json::input_format_t::msgpack)) {
    throw failure("a message is malformed, or nested too deeply");
  }
  return message;
}

}  // namespace

template <class Type>
std::string encode(const Type& message) {
  std::string bytes;
  nlohmann::json::to_msgpack(nlohmann::json(message), bytes);
  return bytes;
}

template <class Type>
std::optional<Type> decode(std::string_view bytes) {
  try {
    return parse_message(bytes).get<Type>();
  } catch (const nlohmann::json::exception&) {
    return std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
}

// Each type that is encoded on its own.
#define BRAID_MESSAGE(Type)                 \
  template std::string encode(const Type&); \
  template std::optional<Type> decode<Type>(std::string_view)

BRAID_MESSAGE(ToCoordinator);
BRAID_MESSAGE(FromCoordinator);
BRAID_MESSAGE(JobTraits);
BRAID_MESSAGE(ToWorker);
BRAID_MESSAGE(FromWorker);
BRAID_MESSAGE(ConsoleCommand);
BRAID_MESSAGE(AgentEvent);
BRAID_MESSAGE(HostContact);
BRAID_MESSAGE(RankRegistration);
BRAID_MESSAGE(RankTable);
BRAID_MESSAGE(std::vector<Diagnosis>);

}  // namespace braid::launch
