#pragma once

#include <string>

namespace braid {

/// A small file's text, from whatever editor, as UTF-8 with no byte-order mark and with \n ending each line.
/// `source` is the file's name, for errors.
std::string plain_text(std::string text, const std::string& source);

}  // namespace braid
