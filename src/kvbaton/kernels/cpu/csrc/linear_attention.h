// What GatedDeltaNet and Mamba2 share. Three jobs follow one another: the convolution, the recurrence and the gated
// norm. Only the recurrence goes token by token, and its tasks are tiles, so even one prompt occupies every thread.
// A state head's state is its tiles, value head after value head, and then the convolution's [earlier token][channel].
// Workers exchange states as bytes, so another order would need another fingerprint.
#pragma once

#include "functions.h"
#include "state_tiles.h"

namespace kvbaton::ISA {

constexpr float kL2NormEpsilon = 1e-6f;  // L2_NORM_EPSILON in Python
constexpr int kConvChunk = 16;           // the tokens in one task of the convolution or the norm

enum class Recurrence { kDeltaRule, kMamba2 };

// As in recurrent_ops.py.
struct StateHead {
  explicit StateHead(const Fields& fields)
      : key_dim(fields.integer("head.key_dim")), value_dim(fields.integer("head.value_dim")),
        value_heads(fields.integer("head.num_value_heads")), conv_size(fields.integer("head.conv_size")) {
    fields.require(key_dim > 0 && value_dim > 0 && value_heads > 0 && conv_size > 0, "the head is empty");
    fields.require(key_dim <= kMaxKeyDim, "keys may have at most " + std::to_string(kMaxKeyDim) + " values");
    fields.require(conv_size <= kConvChunk, "the convolution may see at most " + std::to_string(kConvChunk) + " tokens");
  }

  int values() const { return value_heads * value_dim; }
  int channels() const { return 2 * key_dim + values(); }
  int runs_per_tile() const { return ceil_div(key_dim, kKeysPerRun); }
  int padded_key_dim() const { return round_up(key_dim, kStateColumns); }
  int tile_size() const { return runs_per_tile() * kStateRun; }
  int tiles_per_value_head() const { return ceil_div(value_dim, kStateColumns); }
  int tiles() const { return value_heads * tiles_per_value_head(); }
  size_t conv_offset() const { return size_t(tiles()) * tile_size(); }
  int conv_state_size() const { return (conv_size - 1) * channels(); }

  int key_dim, value_dim, value_heads, conv_size;
};

// Each state head's run of some columns of a buffer.
struct HeadColumns {
  const float* at(size_t row, int head) const { return rows.data + row * rows.width + start + head * stride; }

  Rows rows;
  int start, stride;
};

// The query, the key or the values. State head h has `size` channels from first_channel + h * size.
struct ConvInput {
  HeadColumns columns;
  int first_channel, size;
};

// It reads the fields of the Python class. The file of each operation then sets those below `out`.
struct LinearAttention {
  explicit LinearAttention(const Fields& fields)
      : head(fields), out(fields.rows("out")), heads(out.width / head.values()),
        state(fields, heads, head.conv_offset() + head.conv_state_size()),
        conv_weight(fields.vector("conv_weight", head.conv_size * heads * head.channels())),
        conv_bias(fields.has("conv_bias") ? fields.vector("conv_bias", heads * head.channels()) : nullptr),
        a_log(fields.vector("a_log", heads * head.value_heads)),
        dt_bias(fields.vector("dt_bias", heads * head.value_heads)) {
    fields.require(heads > 0 && out.width == heads * head.values(), "out does not hold whole state heads");
    fields.require(fields.has("norm.weight"), "norm is missing");
  }

  bool accepts(const Batch& batch) const {
    return gate.rows.hold(batch.rows()) && dt.rows.hold(batch.rows()) && out.hold(batch.rows()) && state.holds(batch);
  }

  StateHead head;
  Rows out;
  int heads;
  PagedState state;
  const float *conv_weight, *conv_bias, *a_log, *dt_bias;

  ConvInput query{}, key{}, value{};
  HeadColumns gate{}, dt{};
  Norm norm;
  HeadColumns beta{};           // only for the delta rule
  const float* skip = nullptr;  // this and the limits are only for Mamba-2
  float min_dt = 0, max_dt = kInfinity;
};

// One state head's causal convolution over one span. Tokens are counted from the span's first.
class Convolution {
 public:
  // `history` has the inputs of the tokens before the span, as a state has them.
  Convolution(const LinearAttention& op, int head, int first_row, const float* history)
      : op_(op), head_(head), first_row_(first_row), size_(op.head.conv_size), history_(history) {}

  // Computes `count` of an input's channels from `first`. Each run of 16 results, padded with zeros, is written
  // `run_stride` after the run before it.
  __attribute__((noinline)) void compute(const ConvInput& input, int token, int first, int count, float* to,
                                         size_t run_stride) const {
    const int channel = input.first_channel + head_ * input.size + first, size = size_;
    const size_t all_channels = op_.heads * op_.head.channels();
    const float *weights = op_.conv_weight + channel, *bias = op_.conv_bias ? op_.conv_bias + channel : nullptr;
    const float* inputs[kConvChunk];
    for (int i = 0; i < size; ++i) inputs[i] = inputs_of(input, token - (size - 1) + i) + first;

    // read(run, v) gives vector v of a run.
    const auto compute_run = [&](int at, const auto& read) {
      StateRow sums;
      UNROLL for (int v = 0; v < kStateVectors; ++v) sums[v] = bias ? read(bias + at, v) : splat(0);
      for (int i = 0; i < size; ++i) {
        UNROLL for (int v = 0; v < kStateVectors; ++v) {
          sums[v] = fma(read(weights + i * all_channels + at, v), read(inputs[i] + at, v), sums[v]);
        }
      }
      UNROLL for (int v = 0; v < kStateVectors; ++v) store(to + v * kLanes, silu(sums[v]));
    };
    int at = 0;
    for (; at + kStateColumns <= count; at += kStateColumns, to += run_stride) {
      compute_run(at, [](const float* run, int v) { return load(run + v * kLanes); });
    }
    if (at < count) {
      compute_run(at, [&](const float* run, int v) { return load_some(run + v * kLanes, count - at - v * kLanes, 0); });
    }
  }

  // Writes the state that follows `num_tokens` of the span.
  void save(int num_tokens, const PagedState::Blocks& blocks) const {
    for (int i = 0; i < size_ - 1; ++i) {
      for (const ConvInput* input : {&op_.query, &op_.key, &op_.value}) {
        const float* inputs = inputs_of(*input, num_tokens - (size_ - 1) + i);
        op_.state.write(blocks, head_, op_.head.conv_offset() + place_in_state(*input, i), input->size, inputs);
      }
    }
  }

 private:
  const float* inputs_of(const ConvInput& input, int token) const {
    if (token >= 0) return input.columns.at(first_row_ + token, head_);
    return history_ + place_in_state(input, size_ - 1 + token);
  }

  int place_in_state(const ConvInput& input, int earlier_token) const {
    return earlier_token * op_.head.channels() + input.first_channel / op_.heads;
  }

  const LinearAttention& op_;
  const int head_, first_row_, size_;
  const float* const history_;
};

// One operation on one batch.
template <Recurrence Rule>
class LinearAttender {
 public:
  LinearAttender(Context& context, const LinearAttention& op, const Batch& batch)
      : threads_(context.threads), op_(op), head_(op.head), batch_(batch),
        token_floats_(round_up(2 * head_.padded_key_dim() + 2 * head_.value_heads, kStateColumns)),
        tile_floats_(size_t(batch.rows() | 1) * kStateColumns),  // odd, so that tiles fall in different sets of a cache
        thread_floats_(round_up(std::max(head_.conv_state_size(), head_.tile_size()), kStateColumns)) {
    const size_t all_tokens = size_t(op.heads) * batch.rows() * token_floats_;
    const size_t all_values = size_t(op.heads) * head_.tiles() * tile_floats_;
    tokens_ = context.scratch.floats(all_tokens + all_values + threads_.count() * thread_floats_);
    values_ = tokens_ + all_tokens;
    thread_scratch_ = values_ + all_values;
  }

  void run() const {
    std::vector<Chunk> chunks;
    for (int index = 0; index < int(batch_.spans.size()); ++index) {
      const int count = batch_.spans[index].count;
      for (int first = 0; first < count; first += kConvChunk) {
        chunks.push_back({index, first, std::min(first + kConvChunk, count)});
      }
    }
    const int heads = op_.heads, tiles = head_.tiles();
    threads_.run(chunks.size() * heads, [&](int task, int thread) {
      prepare(chunks[task / heads], task % heads, thread_scratch_ + thread * thread_floats_);
    });
    threads_.run(batch_.spans.size() * heads * tiles, [&](int task, int thread) {
      scan(task / tiles / heads, task / tiles % heads, task % tiles, thread_scratch_ + thread * thread_floats_);
    });
    threads_.run(chunks.size() * heads, [&](int task, int) { finish(chunks[task / heads], task % heads); });
  }

 private:
  static constexpr bool kIsDelta = Rule == Recurrence::kDeltaRule;
  static constexpr int kQueryChains = kIsDelta ? 2 : 4;  // the delta rule's other registers are for its recall

  // Some tokens of a span, counted from the span's first.
  struct Chunk {
    int span, first, end;
  };

  // What all tiles of a state head need of one token. The last two have a number for each value head.
  struct Token {
    float *query, *key, *decay;
    float* rate;  // multiplies what is written to the state: sigmoid(beta), or Mamba-2's dt
  };

  Token token_at(int head, int row) const {
    float* query = tokens_ + (size_t(head) * batch_.rows() + row) * token_floats_;
    float* decay = query + 2 * head_.padded_key_dim();
    return {query, query + head_.padded_key_dim(), decay, decay + head_.value_heads};
  }

  // One token's values for a tile. The recurrence replaces them with its results.
  float* values_at(int head, int tile, int row) const {
    return values_ + (size_t(head) * head_.tiles() + tile) * tile_floats_ + row * kStateColumns;
  }

  // Only a span's first chunk reaches back before the span. So it alone reads and writes the convolution's state.
  void prepare(const Chunk& chunk, int head, float* history) const {
    const Span& span = batch_.spans[chunk.span];
    const SpanState& state = batch_.states[chunk.span];
    const Convolution convolution(op_, head, span.first_row, history);
    if (chunk.first == 0) {
      const PagedState::Blocks* source = PagedState::source(span, state);
      if (source) op_.state.read(*source, head, head_.conv_offset(), head_.conv_state_size(), history);
      else std::fill_n(history, head_.conv_state_size(), 0.0f);
      convolution.save(state.num_kept, state.blocks);
      if (state.checkpoint_after) convolution.save(state.checkpoint_after, state.checkpoint);
    }
    for (int index = chunk.first; index < chunk.end; ++index) {
      const int row = span.first_row + index;
      const Token token = token_at(head, row);
      convolution.compute(op_.query, index, 0, head_.key_dim, token.query, kStateColumns);
      convolution.compute(op_.key, index, 0, head_.key_dim, token.key, kStateColumns);
      if constexpr (kIsDelta) {
        set_length(token.query, 1 / std::sqrt(float(head_.key_dim)));
        set_length(token.key, 1);
      }
      for (int value_head = 0; value_head < head_.value_heads; ++value_head) {
        float* values = values_at(head, value_head * head_.tiles_per_value_head(), row);
        convolution.compute(op_.value, index, value_head * head_.value_dim, head_.value_dim, values, tile_floats_);
      }
      prepare_gates(head, row, token);
    }
  }

  void set_length(float* key, float length) const {
    const int padded = head_.padded_key_dim();
    const float squares = sum_of(padded, [&](int k) { return load(key + k) * load(key + k); });
    const float scale = length / std::sqrt(squares + kL2NormEpsilon);
    for (int k = 0; k < padded; k += kLanes) store(key + k, load(key + k) * scale);
  }

  __attribute__((noinline)) void prepare_gates(int head, int row, const Token& token) const {
    for (int i = 0; i < head_.value_heads; i += kLanes) {
      const int count = head_.value_heads - i, first = head * head_.value_heads + i;
      Vec dt = softplus(load_some(op_.dt.at(row, head) + i, count, 0) + load_some(op_.dt_bias + first, count, 0));
      dt = dt < op_.min_dt ? splat(op_.min_dt) : dt;
      dt = dt > op_.max_dt ? splat(op_.max_dt) : dt;
      store_some(token.decay + i, count, exp(-exp(load_some(op_.a_log + first, count, 0)) * dt));
      store_some(token.rate + i, count, kIsDelta ? sigmoid(load_some(op_.beta.at(row, head) + i, count, 0)) : dt);
    }
  }

  void locate(const PagedState::Blocks& blocks, int head, int tile, StateTile& found) const {
    const size_t first = size_t(tile) * head_.tile_size();
    op_.state.for_each_piece(blocks, head, first, head_.tile_size(), [&](float* piece, int done, int size) {
      for (int at = 0; at < size; at += kStateRun) found.runs[(done + at) / kStateRun] = piece + at;
    });
  }

  // Takes one tile through a span. Kept tokens update it in the sequence's own blocks, and draft tokens in `scratch`.
  void scan(int span_index, int head, int tile, float* scratch) const {
    const Span& span = batch_.spans[span_index];
    const SpanState& state = batch_.states[span_index];
    const int num_runs = head_.runs_per_tile(), value_head = tile / head_.tiles_per_value_head();
    StateTile own, other, drafted;
    locate(state.blocks, head, tile, own);
    for (int run = 0; run < num_runs; ++run) drafted.runs[run] = scratch + run * kStateRun;

    const StateTile* from = &own;
    const PagedState::Blocks* source = PagedState::source(span, state);
    if (!source) {
      for (int run = 0; run < num_runs; ++run) std::fill_n(own.runs[run], kStateRun, 0.0f);
    } else if (source != &state.blocks) {
      locate(*source, head, tile, other);
      copy_state_tile(other, own, num_runs);
    }

    StateRow recalled = {};
    if constexpr (kIsDelta) recall(own, num_runs, token_at(head, span.first_row).key, recalled);
    for (int index = 0; index < span.count; ++index) {
      const StateTile* to = index < state.num_kept ? &own : &drafted;
      step(*from, *to, head, tile, value_head, span.first_row + index, index + 1 == span.count, recalled);
      from = to;
      if (index + 1 == state.checkpoint_after) {
        locate(state.checkpoint, head, tile, other);
        copy_state_tile(own, other, num_runs);
      }
    }
  }

  // For the delta rule, `recalled` has this token's key @ from, and gets the next token's key @ to.
  INLINE void step(const StateTile& from, const StateTile& to, int head, int tile, int value_head, int row, bool is_last,
                   StateRow& recalled) const {
    const Token token = token_at(head, row);
    float* values = values_at(head, tile, row);
    StateUpdate update{token.query, token.key, is_last ? nullptr : token.key + token_floats_, token.decay[value_head], {}};
    UNROLL for (int v = 0; v < kStateVectors; ++v) {
      Vec value = load(values + v * kLanes);
      if constexpr (kIsDelta) value = fma(splat(-update.decay), recalled[v], value);
      update.values[v] = value * token.rate[value_head];
    }
    StateRow result;
    const int num_runs = head_.runs_per_tile();
    if (kIsDelta && !is_last) update_state_tile<kQueryChains, true>(from, to, num_runs, update, result, recalled);
    else update_state_tile<kQueryChains, false>(from, to, num_runs, update, result, recalled);
    UNROLL for (int v = 0; v < kStateVectors; ++v) {
      if constexpr (!kIsDelta) {
        result[v] = fma(splat(op_.skip[head * head_.value_heads + value_head]), load(values + v * kLanes), result[v]);
      }
      store(values + v * kLanes, result[v]);
    }
  }

  // The delta rule normalises each value head and then gates it. Mamba-2 gates first, and normalises the state head.
  void finish(const Chunk& chunk, int head) const {
    const int first_row = batch_.spans[chunk.span].first_row, dim = head_.value_dim, width = head_.values();
    for (int row = first_row + chunk.first; row < first_row + chunk.end; ++row) {
      float* out = op_.out.data + size_t(row) * op_.out.width + head * width;
      const float* results = values_at(head, 0, row);
      for (float* to = out; to < out + width; to += dim) {
        for (int column = 0; column < dim; column += kStateColumns, results += tile_floats_) {
          if (column + kStateColumns <= dim) std::memcpy(to + column, results, sizeof(StateRow));
          else std::copy_n(results, dim - column, to + column);
        }
        if constexpr (kIsDelta) normalize(to, dim, op_.norm.weights);
      }
      const float* gate = op_.gate.at(row, head);
      int i = 0;
      for (; i + kLanes <= width; i += kLanes) store(out + i, load(out + i) * silu(load(gate + i)));
      const int rest = width - i;
      if (rest) store_some(out + i, rest, load_some(out + i, rest, 0) * silu(load_some(gate + i, rest, 0)));
      if constexpr (!kIsDelta) normalize(out, width, op_.norm.weights + head * width);
    }
  }

  void normalize(float* x, int count, const float* weights) const {
    const float scale = rms_scale(x, count, op_.norm.epsilon);
    for (int i = 0; i < count; ++i) x[i] = x[i] * scale * weights[i];
  }

  Threads& threads_;
  const LinearAttention& op_;
  const StateHead head_;
  const Batch& batch_;
  const size_t token_floats_, tile_floats_, thread_floats_;
  float* tokens_;  // [state head][row]; see Token
  float* values_;  // [state head][tile][row][column]
  float* thread_scratch_;
};

template <Recurrence Rule>
Op lowered_linear_attention(const LinearAttention& op) {
  return {[=](const Batch& batch) { return op.accepts(batch); },
          [=](Context& context, const Batch& batch) { LinearAttender<Rule>(context, op, batch).run(); }};
}

}  // namespace kvbaton::ISA
