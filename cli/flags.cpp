#include "cli/flags.h"

#include "checkpoints/storage/storage_view.h"
#include "support/text.h"

namespace braid::cli {

CLI::Validator path_or_bucket() {
  return {[](const std::string& path) {
            const auto problem = wrong_url_problem(path);
            return problem ? "it " + *problem : "";
          },
          ""};
}

// CLI11 would read the leading zeros of a pod's number as octal.
CLI::Option* add_number(CLI::App& command, const char* name, std::optional<int>& value, int least, int most,
                        const char* help) {
  const auto take = [=, &value](const std::string& text) {
    const int64_t number = parse_integer(text).value_or(-1);
    if (number < least || number > most) {
      throw CLI::ValidationError(split_at(name, ",").front(),
                                 fmt::format("Value {} not in range {} to {}", text, least, most));
    }
    value = static_cast<int>(number);
  };
  return command.add_option_function<std::string>(name, take, help)->type_name("N");
}

CLI::Option* add_step(CLI::App& command, const char* flag, std::optional<int64_t>& step, const char* help) {
  return command.add_option(flag, step, help)->type_name("STEP")->transform([](const std::string& text) {
    // CLI11 would read the leading zeros of a folder's name as octal.
    const auto number = text.starts_with("step-") ? checkpoints::step_named(text) : parse_integer(text);
    if (number.value_or(0) < 1) {
      throw CLI::ValidationError(text + " is not a step, such as 200");
    }
    return std::to_string(number.value_or(0));
  });
}

CLI::Option* add_run(CLI::App& command, std::optional<std::string>& run) {
  return command.add_option("--run", run, "Which run, if the folder holds checkpoints of several")
      ->type_name("ID");
}

void add_model_choice(CLI::App& command, ModelChoice& choice) {
  command.add_option("dir", choice.checkpoints, "A folder of checkpoints, or one of them")
      ->check(path_or_bucket())
      ->required()
      ->type_name("DIR");
  add_run(command, choice.run);
  add_step(command, "--step", choice.step, "Take this step instead of the newest");
  command
      .add_option("--tokenizer", choice.tokenizer,
                  "The tokenizer, if the checkpoint has none, or one that adds tokens")
      ->check(path_or_bucket())
      ->type_name("PATH");
  command
      .add_option("--chat-template", choice.chat_template,
                  "A Jinja file, \"chatml\", or the number of a corpus of the job's mix")
      ->type_name("TEMPLATE");
  command.add_option("--base", choice.base, "The model that holds the frozen weights, if it has moved")
      ->check(path_or_bucket())
      ->type_name("DIR");
}

void add_host_flags(CLI::App& command, launch::LaunchOptions& options) {
  command.add_option("-H,--hostfile", options.hostfile, "The nodes, one to a line: node-1 slots=4")
      ->type_name("FILE");
  command.add_option("--ssh-command", options.ssh_command, "What to run for ssh, such as \"ssh -p 2222\"")
      ->type_name("COMMAND");
  add_number(command, "--ssh-port", options.ssh_port, 1, 65535,
             "The port that the hosts' ssh servers listen on");
  add_number(command, "--master-port", options.master_port, 1, 65535,
             "The port that the nodes listen on (default: 29500)");
  command
      .add_option("--env", options.variables,
                  "Give the workers a variable, besides NCCL_* and UCX_*; may be repeated")
      ->type_name("NAME[=VALUE]")
      ->allow_extra_args(false);
}

}  // namespace braid::cli
