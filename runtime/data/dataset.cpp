#include "runtime/data/dataset.h"

#include "support/checksum.h"
#include "support/units.h"

namespace braid {

std::string Dataset::fingerprint() const {
  const RandomKey key = RandomKey(0).with("fingerprint");
  Checksum checksum;
  int64_t bytes = 0;
  for (int64_t place = 0; place < std::min<int64_t>(size(), 8192) && bytes < 32 * mebibyte; ++place) {
    for (const auto& [name, field] : load(key.permute(place, size()), key.with(place))) {
      const at::Tensor dense = field.contiguous();
      checksum.add({static_cast<const std::byte*>(dense.const_data_ptr()), dense.nbytes()});
      bytes += static_cast<int64_t>(dense.nbytes());
    }
  }
  return checksum.text();
}

}  // namespace braid
