#pragma once

namespace braid {

/// What a model learns, which decides the fields that Braid's own data formats give it.
enum class Task {
  next_token,        ///< "tokens" and "targets".
  masked_tokens,     ///< Those, and "length", which counts the tokens before the padding.
  source_to_target,  ///< Those three, and the decoder's "target_tokens".
  images,            ///< "images" and "labels".
  custom,            ///< None: it needs a data format of its own.
};

inline bool is_text(Task task) { return task <= Task::source_to_target; }

}  // namespace braid
