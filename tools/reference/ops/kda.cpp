// KDA in float64, one token after another: the gated delta rule with a decay for each channel, as in Kimi Linear.
// Only a workload's q lengths count, and every sequence continues from a state.

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "tools/reference/ops/table.h"

namespace kernelgen::harness {
namespace {

using std::int64_t;

using Values = std::vector<double>;

// Each chunk's operands are rounded to 16 bits, and the recurrence carries those errors on.
constexpr double kTolerance = 1e-2;
// The delta rule subtracts, so small rows are common and carry the errors of large ones.
constexpr double kCancellingRowFloor = 0.5;
constexpr double kL2Epsilon = 1e-6;
constexpr double kStateDeviation = 0.3;
constexpr double kConvWeightDeviation = 0.5;

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
double silu(double x) { return x * sigmoid(x); }
double softplus(double x) { return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))); }
double sum_of_squares(std::span<const double> x) { return std::inner_product(x.begin(), x.end(), x.begin(), 0.0); }

// Applies `function` to each value. NaN stays NaN.
void transform_values(HostTensor& tensor, double (*function)(double)) {
  Values row(tensor.stride(0));
  for (int64_t first = 0; first < tensor.element_count(); first += std::ssize(row)) {
    tensor.read(first, row);
    std::ranges::transform(row, row.begin(), function);
    tensor.write(first, row);
  }
}

// The state grows without bound under keys much longer than 1.
double key_deviation(const KdaSpec& spec) { return spec.qk_l2norm ? 1 : 0.7 / std::sqrt(spec.head_dim); }

// As in trained models, some channels forget within a token and others remember for hundreds.
void add_gates(const KdaSpec& spec, RandomInputs& inputs) {
  if (spec.gate == KdaSpec::Gate::kGiven) {
    return transform_values(inputs.add_rows("g", 1.5), [](double x) { return -std::exp(x - 4); });
  }
  inputs.add_rows("g");
  inputs.add_random("A_log", 0.5);
  transform_values(inputs.add_random("dt_bias", 1.5), [](double x) { return x - 4; });
}

// Every checkpoint that a sequence reaches gets one of the `free_slots`.
void add_checkpoints(const KdaSpec& spec, RandomInputs& inputs, std::span<const int64_t> free_slots) {
  Values slots;
  auto next = free_slots.begin();
  for (const Sequence& sequence : inputs.workload().sequences) {
    for (int64_t column = 0; column < inputs.extent("C"); ++column) {
      slots.push_back(column < spec.checkpoints_in(sequence.q_len) ? static_cast<double>(*next++) : -1);
    }
  }
  inputs.add("checkpoint_indices", slots);
}

// The slots are shuffled, and only those that a sequence starts from hold a state.
void add_states(const KdaSpec& spec, RandomInputs& inputs) {
  const int64_t width = inputs.extent("S");
  const std::vector<int64_t> order = inputs.random().permutation(inputs.extent("N"));
  inputs.add("state_indices", Values(order.begin(), order.begin() + inputs.extent("B") * width));
  if (spec.checkpoint_tokens) add_checkpoints(spec, inputs, std::span(order).subspan(inputs.extent("B") * width));
  Values accepted(inputs.extent("B"));
  for (double& count : accepted) count = inputs.random().integer(1, width);
  if (spec.speculative) inputs.add("num_accepted", accepted);
  const auto add_pool = [&](const char* name, double deviation) {
    HostTensor& pool = inputs.add(name);
    for (int64_t sequence = 0; sequence < std::ssize(accepted); ++sequence) {
      const int64_t slot = order[sequence * width + static_cast<int64_t>(accepted[sequence]) - 1];
      inputs.random().fill(pool, slot * pool.stride(0), pool.stride(0), deviation);
    }
  };
  add_pool("state", kStateDeviation);
  if (spec.conv_width) add_pool("conv_state", key_deviation(spec));
}

void add_inputs(const KdaSpec& spec, RandomInputs& inputs) {
  inputs.add_offsets("cu_seqlens");
  inputs.add_rows("q");
  inputs.add_rows("k", key_deviation(spec));
  inputs.add_rows("v");
  HostTensor& beta = inputs.add_rows("beta");
  if (spec.beta == KdaSpec::Beta::kGiven) transform_values(beta, sigmoid);
  add_gates(spec, inputs);
  add_states(spec, inputs);
  if (spec.conv_width) inputs.add_random("conv_weight", kConvWeightDeviation);
  if (!spec.output_norm) return;
  inputs.add_rows("z");
  transform_values(inputs.add_random("norm_weight", 0.2), [](double x) { return 1 + x; });
}

void normalize(std::span<double> vector) {
  const double length = std::sqrt(sum_of_squares(vector) + kL2Epsilon);
  for (double& value : vector) value /= length;
}

Values row_of(const HostTensor& tensor, int64_t row) {
  Values values(tensor.stride(0));
  tensor.read(row * tensor.stride(0), values);
  return values;
}

// Transposes each of the matrices.
Values transposed(const Values& matrices, std::size_t rows, std::size_t columns) {
  Values result(matrices.size());
  for (std::size_t first = 0; first < matrices.size(); first += rows * columns) {
    for (std::size_t row = 0; row < rows; ++row) {
      for (std::size_t column = 0; column < columns; ++column) {
        result[first + column * rows + row] = matrices[first + row * columns + column];
      }
    }
  }
  return result;
}

// What a sequence hands from one token to the next.
struct Memory {
  Values state;    // [Hv, D, Dv]
  Values history;  // [conv_width - 1, C]
};

// One value head's operands for one token.
struct Step {
  std::span<const double> query;
  std::span<const double> key;
  std::span<const double> value;
  Values decays;  // the factor for each key channel
  double beta;
};

// S = diag(decays) S;  v_new = v - S^T k;  S += beta k v_new^T;  output += S^T q
void apply_delta_rule(const Step& step, std::span<double> state, std::span<double> output) {
  const std::size_t width = output.size();
  Values v_new(step.value.begin(), step.value.end());
  for (std::size_t row = 0; row < step.key.size(); ++row) {
    for (std::size_t column = 0; column < width; ++column) {
      state[row * width + column] *= step.decays[row];
      v_new[column] -= step.key[row] * state[row * width + column];
    }
  }
  for (std::size_t row = 0; row < step.key.size(); ++row) {
    for (std::size_t column = 0; column < width; ++column) {
      state[row * width + column] += step.key[row] * step.beta * v_new[column];
      output[column] += step.query[row] * state[row * width + column];
    }
  }
}

// The arithmetic of one token.
class Layer {
 public:
  Layer(const KdaSpec& spec, const TensorSet& inputs)
      : spec_(spec),
        inputs_(inputs),
        a_log_(weights("A_log")),
        dt_bias_(weights("dt_bias")),
        conv_weight_(weights("conv_weight")),
        norm_weight_(weights("norm_weight")) {}

  // `output` is [Hv, Dv], and holds zeros.
  void advance(int64_t token, Memory& memory, std::span<double> output) const {
    const Values channels = prepared_channels(token, memory.history);
    const Values gates = row_of(inputs_.at("g"), token);
    const Values betas = row_of(inputs_.at("beta"), token);
    const std::size_t size = spec_.head_dim;
    const std::size_t width = spec_.v_head_dim;
    const auto keys = std::span(channels).subspan(spec_.num_heads * size);
    const auto values = keys.subspan(spec_.num_heads * size);
    for (int head = 0; head < spec_.num_v_heads; ++head) {
      const std::size_t shared = head / spec_.group_size() * size;
      const Step step{std::span(channels).subspan(shared, size), keys.subspan(shared, size),
                      values.subspan(head * width, width), decays(head, gates), activated_beta(betas[head])};
      apply_delta_rule(step, std::span(memory.state).subspan(head * size * width), output.subspan(head * width, width));
    }
    for (double& value : output) value *= spec_.scale;
    if (spec_.output_norm) norm_output(row_of(inputs_.at("z"), token), output);
  }

 private:
  Values weights(const char* name) const { return inputs_.contains(name) ? inputs_.at(name).values() : Values(); }

  // q's, k's, then v's.
  Values prepared_channels(int64_t token, Values& history) const {
    Values channels;
    for (const char* name : {"q", "k", "v"}) {
      const Values row = row_of(inputs_.at(name), token);
      channels.insert(channels.end(), row.begin(), row.end());
    }
    if (spec_.conv_width) convolve(*spec_.conv_width, history, channels);
    const std::size_t size = spec_.head_dim;
    for (int vector = 0; spec_.qk_l2norm && vector < 2 * spec_.num_heads; ++vector) {
      normalize(std::span(channels).subspan(vector * size, size));
    }
    return channels;
  }

  void convolve(std::size_t taps, Values& history, Values& channels) const {
    history.insert(history.end(), channels.begin(), channels.end());
    for (std::size_t channel = 0; channel < channels.size(); ++channel) {
      double sum = 0;
      for (std::size_t tap = 0; tap < taps; ++tap) {
        sum += conv_weight_[channel * taps + tap] * history[tap * channels.size() + channel];
      }
      channels[channel] = silu(sum);
    }
    history.erase(history.begin(), history.begin() + std::ssize(channels));
  }

  double log_decay(int head, std::size_t index, double gate) const {
    if (spec_.gate == KdaSpec::Gate::kGiven) return gate;
    const double rate = std::exp(a_log_[head]);
    const double x = gate + dt_bias_[index];
    return spec_.gate == KdaSpec::Gate::kBounded ? spec_.lower_bound * sigmoid(rate * x) : -rate * softplus(x);
  }

  Values decays(int head, const Values& gates) const {
    Values factors(spec_.head_dim);
    for (std::size_t channel = 0; channel < factors.size(); ++channel) {
      const std::size_t index = spec_.decay_by_head ? head : head * factors.size() + channel;
      factors[channel] = std::exp(log_decay(head, index, gates[index]));
    }
    return factors;
  }

  double activated_beta(double beta) const {
    if (spec_.beta == KdaSpec::Beta::kGiven) return beta;
    return spec_.beta == KdaSpec::Beta::kDoubleSigmoid ? 2 * sigmoid(beta) : sigmoid(beta);
  }

  void norm_output(const Values& z, std::span<double> output) const {
    const std::size_t width = spec_.v_head_dim;
    const auto gate = spec_.output_norm == KdaSpec::OutputNorm::kSilu ? silu : sigmoid;
    for (std::size_t first = 0; first < output.size(); first += width) {
      const double rms = std::sqrt(sum_of_squares(output.subspan(first, width)) / width + spec_.norm_eps);
      for (std::size_t channel = 0; channel < width; ++channel) {
        output[first + channel] *= norm_weight_[channel] * gate(z[first + channel]) / rms;
      }
    }
  }

  const KdaSpec& spec_;
  const TensorSet& inputs_;
  Values a_log_;
  Values dt_bias_;
  Values conv_weight_;
  Values norm_weight_;
};

// A pool whose slots all keep their bits, until write_slot says otherwise.
ExpectedTensor untouched_pool(const char* name, const HostTensor& pool, ErrorMeasure measure, double tolerance) {
  ExpectedTensor kept{name, pool.sizes(), measure, tolerance, 0, pool.size(0), Values(pool.element_count())};
  kept.row_floor = kCancellingRowFloor;
  const std::size_t slot_bytes = pool.stride(0) * bytes_of(pool.dtype());
  for (int64_t slot = 0; slot < pool.size(0); ++slot) {
    kept.kept_rows.emplace(slot, pool.bytes().substr(slot * slot_bytes, slot_bytes));
  }
  return kept;
}

void write_slot(ExpectedTensor& pool, int64_t slot, const Values& values) {
  pool.kept_rows.erase(slot);
  std::ranges::copy(values, pool.values.begin() + slot * std::ssize(values));
}

// Takes each sequence from its slot, through the layer, to its slots.
class Reference {
 public:
  Reference(const KdaSpec& spec, const TensorSet& inputs)
      : spec_(spec),
        inputs_(inputs),
        offsets_(inputs.at("cu_seqlens")),
        layer_(spec, inputs),
        out_(zero_rows("out", inputs.at("v").sizes(), offsets_, ErrorMeasure::kRelativeRms, kTolerance)),
        state_(untouched_pool("state", inputs.at("state"), ErrorMeasure::kRelativeRms, kTolerance)) {
    out_.row_floor = kCancellingRowFloor;
    if (spec.conv_width) conv_state_ = untouched_pool("conv_state", inputs.at("conv_state"), ErrorMeasure::kExact, 0);
  }

  std::vector<ExpectedTensor> compute() && {
    for (int64_t sequence = 0; sequence + 1 < offsets_.size(0); ++sequence) run_sequence(sequence);
    std::vector<ExpectedTensor> outputs;
    outputs.push_back(std::move(out_));
    outputs.push_back(std::move(state_));
    if (conv_state_) outputs.push_back(std::move(*conv_state_));
    return outputs;
  }

 private:
  // Negative past the end of the row.
  int64_t slot_at(const char* name, int64_t sequence, int64_t column = 0) const {
    const HostTensor& indices = inputs_.at(name);
    return column < indices.stride(0) ? indices.get_integer(sequence * indices.stride(0) + column) : -1;
  }

  Memory load(int64_t sequence, int64_t slot) const {
    Memory memory{row_of(inputs_.at("state"), slot), conv_state_ ? row_of(inputs_.at("conv_state"), slot) : Values()};
    if (spec_.state_by_value) memory.state = transposed(memory.state, spec_.v_head_dim, spec_.head_dim);
    if (inputs_.contains("has_state") && inputs_.at("has_state").get(sequence) == 0) {
      std::ranges::fill(memory.state, 0);
      std::ranges::fill(memory.history, 0);
    }
    return memory;
  }

  void store(const Memory& memory, int64_t slot) {
    if (slot < 0) return;
    write_slot(state_, slot,
               spec_.state_by_value ? transposed(memory.state, spec_.head_dim, spec_.v_head_dim) : memory.state);
    if (conv_state_) write_slot(*conv_state_, slot, memory.history);
  }

  void run_sequence(int64_t sequence) {
    const int64_t first = offsets_.get_integer(sequence);
    const int64_t end = offsets_.get_integer(sequence + 1);
    if (first == end) return;
    const int64_t start = slot_at("state_indices", sequence,
                                  spec_.speculative ? inputs_.at("num_accepted").get_integer(sequence) - 1 : 0);
    if (start < 0) return;
    Memory memory = load(sequence, start);
    const int64_t row_size = inputs_.at("v").stride(0);
    for (int64_t token = first; token < end; ++token) {
      layer_.advance(token, memory, std::span(out_.values).subspan((token - out_.first_row) * row_size, row_size));
      const int64_t done = token + 1 - first;
      if (spec_.speculative) store(memory, slot_at("state_indices", sequence, done - 1));
      if (spec_.checkpoint_tokens && done % *spec_.checkpoint_tokens == 0) {
        store(memory, slot_at("checkpoint_indices", sequence, spec_.checkpoints_in(done) - 1));
      }
    }
    if (!spec_.speculative)
      store(memory, inputs_.contains("write_indices") ? slot_at("write_indices", sequence) : start);
  }

  const KdaSpec& spec_;
  const TensorSet& inputs_;
  const HostTensor& offsets_;
  Layer layer_;
  ExpectedTensor out_;
  ExpectedTensor state_;
  std::optional<ExpectedTensor> conv_state_;
};

std::vector<ExpectedTensor> expected(const KdaSpec& spec, const TensorSet& inputs) {
  return Reference(spec, inputs).compute();
}

// Of q, k, v, beta, g, z and out.
int64_t token_bytes(const KdaSpec& spec) {
  const int64_t values = int64_t{spec.num_v_heads} * spec.v_head_dim;
  const int64_t gates = int64_t{spec.num_v_heads} * (spec.decay_by_head ? 1 : spec.head_dim);
  return (spec.conv_channels() + spec.num_v_heads + values * (spec.output_norm ? 2 : 1)) * bytes_of(spec.dtype) +
         gates * bytes_of(spec.gate == KdaSpec::Gate::kGiven ? DType::kFp32 : spec.dtype);
}

int64_t weight_bytes(const KdaSpec& spec) {
  int64_t floats = spec.output_norm ? spec.v_head_dim : 0;
  if (spec.gate != KdaSpec::Gate::kGiven) {
    floats += int64_t{spec.num_v_heads} * (spec.decay_by_head ? 2 : 1 + spec.head_dim);
  }
  return floats * bytes_of(DType::kFp32) +
         int64_t{spec.conv_channels()} * spec.conv_width.value_or(0) * bytes_of(spec.dtype);
}

UsefulWork useful_work(const KdaSpec& spec, const Workload& workload) {
  // A token multiplies the state by its key and by its query, and adds an outer product to it.
  constexpr int kFlopsPerStateValue = 6;
  const int64_t tokens = workload.total(&Sequence::q_len);
  const int64_t slots_read = std::ranges::count_if(workload.sequences, [](Sequence s) { return s.q_len > 0; });
  int64_t slots_written = spec.speculative ? tokens : slots_read;
  for (const Sequence& sequence : workload.sequences) slots_written += spec.checkpoints_in(sequence.q_len);
  const int64_t state_values = int64_t{spec.num_v_heads} * spec.head_dim * spec.v_head_dim;
  const int64_t history_values = int64_t{spec.conv_channels()} * (spec.conv_width.value_or(1) - 1);
  const int64_t slot_bytes = state_values * bytes_of(spec.state_dtype) + history_values * bytes_of(spec.dtype);
  return {.flops = kFlopsPerStateValue * tokens * state_values,
          .bytes = tokens * token_bytes(spec) + (slots_read + slots_written) * slot_bytes + weight_bytes(spec)};
}

DefaultShapes default_shapes(const KdaSpec& spec) {
  // A draft takes a slot for each of its tokens, so it must be short.
  if (spec.speculative) {
    return {.run = "q=4+q=2+q=1", .simulated_bench = {"batch=2,q=4"}, .timed_bench = {"batch=32,q=4"}};
  }
  return {.run = "q=100+q=40+batch=2,q=1",
          .simulated_bench = {"batch=2,q=128", "batch=4,q=1"},
          .timed_bench = {"q=8192", "batch=8,q=1024", "batch=128,q=1"}};
}

}  // namespace

OperatorReference<KdaSpec> reference_for(const KdaSpec& spec) {
  return {add_inputs, expected, useful_work, default_shapes(spec)};
}

}  // namespace kernelgen::harness
