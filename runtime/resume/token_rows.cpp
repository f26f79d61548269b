#include "runtime/resume/token_rows.h"

#include <ATen/ops/zeros.h>

namespace braid::runtime {

// A layout views each of the two parameters as one long row. Every element of the table has one owner, so
// the sum over the ranks is exact.
void start_from_table(const TokenRowsSpec& token_rows, parallel::Shards& weights,
                      const parallel::Layout& layout, parallel::Communicator& world) {
  const ParameterSpec& table = layout.spec().parameters[token_rows.table.first];
  const ParameterSpec& rows = layout.spec().parameters[token_rows.rows.first];
  const at::Tensor values = at::zeros({element_count(rows.shape)}, at::kDouble);

  const int64_t start = token_rows.first * table.shape[1];
  const parallel::Piece in_table{.area = {{0, 1}, {start, start + values.numel()}}};
  for (const parallel::Piece& piece : layout.bucket(world.rank(), table.bucket).owned_pieces) {
    const parallel::Rectangle area = intersect(piece.area, in_table.area);
    if (piece.parameter == token_rows.table.first && !area.columns.empty()) {
      parallel::view_of(values, in_table, area).copy_(parallel::view_of(weights[table.bucket], piece, area));
    }
  }
  world.all_reduce(values).wait();

  const parallel::Piece whole{.area = parallel::matrix_of(rows)};
  for (const parallel::Piece& piece : layout.bucket(world.rank(), rows.bucket).held_pieces) {
    if (piece.parameter == token_rows.rows.first) {
      parallel::view_of(weights[rows.bucket], piece, piece.area)
          .copy_(parallel::view_of(values, whole, piece.area));
    }
  }
}

}  // namespace braid::runtime
