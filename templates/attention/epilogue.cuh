// What a block does with its warps' results: it writes the output, or a partial for combine.cuh.
#pragma once

#include "attention/batch.cuh"
#include "attention/softmax.cuh"
#include "sm80/cp_async.cuh"
#include "sm90/warp_rows.cuh"

namespace kg::attention {

// What a warp has gathered for its rows: weighted values, and the statistics to normalise them.
template <class Config, int kColumns = Config::kTiling.warp_value_columns()>
struct WarpResult {
  using Output = Accumulator<Config::kTiling.warp_rows, kColumns>;

  Output output{};
  OnlineSoftmax<Config, Output::kThreadRows> softmax;
};

// O = O / sum, by the whole block. Rows pass through shared memory so that they leave in whole 16-byte vectors.
template <class Config>
void write_output(const Params& params, const QueryTile<Config>& tile, WarpResult<Config>& result) {
  using Place = WarpPlace<Config>;
  static_assert(Place::kKeyWarps == 1, "key_warps.cuh is for the others");
  // Warps beyond those that one pass needs find no row.
  constexpr int kRows = Config::kTiling.rows();
  using Copier = RowCopier<kRows, smaller(Config::kTiling.warps(), kRows / kRowsPerCopy)>;
  const SharedTile<kRows, Config::kTiling.value_columns()> staged{dynamic_shared_memory()};
#pragma unroll
  for (int thread_row = 0; thread_row < result.output.kThreadRows; ++thread_row) {
    const int row = Place::first_row() + result.output.row_of(thread_row);
    const RowEpilogue<Config> epilogue =
        result.softmax.rows[thread_row].epilogue(params, tile.kv_head, tile.rows.begin + row);
    result.output.for_each_in_row(thread_row, [&](float& value, int) { value = epilogue.normalised(value); });
    if (params.lse.address != 0 && writes_statistics<Config>() && tile.has_row(row)) {
      store_global<float>(tile.address_in(params.lse, row), epilogue.log_sum_exp);
    }
  }
  store_rounded<typename Config::Element>(staged, Place::first_row(), Place::first_column(), result.output);
  __syncthreads();
#pragma unroll 1
  for (int pass = 0; pass < Copier::kPasses; ++pass) {
    const int row = Copier::row(pass);
    const u64 destination = tile.address_in(params.out, row) + Copier::byte_in_row();
    if (tile.has_row(row)) Copier::template store<Config::kValueDim>(staged, pass, destination);
  }
}

// O = O / sum in one warp's registers. It writes lse.
template <class Config, class Output>
void normalise_by_warp(const Params& params, const QueryTile<Config>& tile, const OnlineSoftmax<Config, 2>& softmax,
                       Output& output) {
  using Place = WarpPlace<Config>;
#pragma unroll
  for (int thread_row = 0; thread_row < Output::kThreadRows; ++thread_row) {
    const int row = Place::first_row() + Output::row_of(thread_row);
    const RowEpilogue<Config> epilogue = softmax.rows[thread_row].epilogue(params, tile.kv_head, tile.rows.begin + row);
    output.for_each_in_row(thread_row, [&](float& value, int) { value = epilogue.normalised(value); });
    if (params.lse.address != 0 && writes_statistics<Config>() && tile.has_row(row)) {
      store_global<float>(tile.address_in(params.lse, row), epilogue.log_sum_exp);
    }
  }
}

// As write_output() by one warp, with stmatrix and no barrier of the block, for warp-specialised kernels. The warp has
// kWidth of each row's values. They pass through its rows of `staging`, a tile that the products are done with.
template <int kWidth, class Config, class Output>
void write_output_by_warp(const Params& params, const QueryTile<Config>& tile, u32 staging,
                          const OnlineSoftmax<Config, 2>& softmax, Output& output) {
  using Place = WarpPlace<Config>;
  normalise_by_warp(params, tile, softmax, output);
  using Tile = SharedTile<Config::kTiling.rows(), Output::kColumns>;
  const Tile staged{staging + Place::value_index() * Tile::kBytes};
  stmatrix_rounded<typename Config::Element>(staged, Place::first_row(), output);
  __syncwarp();
  const int row = Place::first_row() + lane_index();
  store_rows<kWidth>(staged, Place::first_row(), Output::kRows,
                     tile.has_row(row) ? tile.address_in(params.out, row) + 2 * Place::first_column() : 0);
}

// Calls visit(thread row, address of its statistics, for_each_pair) for this thread's rows of a partial.
// for_each_pair(move) calls move(address, first, second) for this thread's values of the row.
template <class Config, int kColumns, class Visit>
void for_each_partial_row(const Partials& partials, i64 first_partial_row, const QueryTile<Config>& tile,
                          WarpResult<Config, kColumns>& result, Visit visit,
                          int first_column = WarpPlace<Config>::first_column()) {
  using Place = WarpPlace<Config>;
#pragma unroll
  for (int thread_row = 0; thread_row < result.output.kThreadRows; ++thread_row) {
    const int row = Place::first_row() + result.output.row_of(thread_row);
    if (!tile.has_row(row)) continue;
    const i64 partial_row = first_partial_row + row;
    const u64 values = partials.outputs() +
                       (partial_row * Config::kValueDim + first_column + result.output.column_of(0)) * sizeof(float);
    visit(thread_row, partials.statistics_of(partial_row), [&](auto move) {
#pragma unroll
      for (int pair = 0; pair < result.output.kThreadColumns / 2; ++pair) {
        if (kColumns * Place::kValueWarps > Config::kValueDim && first_column + pair * 8 >= Config::kValueDim) continue;
        move(values + pair * 8 * sizeof(float), result.output.at(thread_row, 2 * pair),
             result.output.at(thread_row, 2 * pair + 1));
      }
    });
  }
}

template <class Config, int kColumns>
void write_partial(const Partials& partials, i64 first_partial_row, const QueryTile<Config>& tile,
                   WarpResult<Config, kColumns>& result, bool with_values = true,
                   int first_column = WarpPlace<Config>::first_column()) {
  for_each_partial_row(
      partials, first_partial_row, tile, result,
      [&](int thread_row, u64 statistics, auto for_each_pair) {
        const RowStatistics<Config>& row = result.softmax.rows[thread_row];
        if (writes_statistics<Config>()) store_global(statistics, Float2{row.row_max, row.sum});
        if (!with_values) return;
        for_each_pair([](u64 address, float first, float second) { store_global(address, Float2{first, second}); });
      },
      first_column);
}

}  // namespace kg::attention
