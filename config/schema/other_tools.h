// What Hugging Face's TrainingArguments, TRL's SFTConfig and Megatron-LM call Braid's keys, for "did you
// mean". docs/job-file.md has the same table, and a test keeps the two equal.
#pragma once

#include <string>
#include <vector>

namespace braid::config {

struct OtherToolsNames {
  std::vector<std::string> hugging_face;  ///< TRL's and PEFT's too.
  std::vector<std::string> megatron;
  std::string key;   ///< Empty if Braid needs none.
  std::string hint;  ///< A sentence, where the meaning differs.
};

const std::vector<OtherToolsNames>& names_in_other_tools();

/// The row that has `name`, or null. The name may be in any case, and spelt as a flag: "--clip-grad".
const OtherToolsNames* find_in_other_tools(std::string name);

}  // namespace braid::config
