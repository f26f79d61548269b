// What a model learns, which decides the fields that Braid's own data formats give it.
#pragma once

namespace braid {

enum class Task {
  next_token,        ///< Causal language modelling: "tokens" and "targets".
  masked_tokens,     ///< Masked language modelling: those, and "length", the tokens before the padding.
  source_to_target,  ///< Sequence to sequence: those three, and the decoder's "target_tokens".
  text_classes,      ///< Sequence classification: "tokens", "length" and "labels".
  images,            ///< Image classification: "images" and "labels".
  custom,            ///< None: it needs a data format of its own.
};

/// Whether it predicts tokens.
inline bool is_text(Task task) {
  return task == Task::next_token || task == Task::masked_tokens || task == Task::source_to_target;
}

/// Whether its input is tokens.
inline bool reads_text(Task task) { return is_text(task) || task == Task::text_classes; }

}  // namespace braid
