// On a GPU, kernels report the wrong metadata that a live row needs, and nothing else.

#include "support/hash.h"
#include "tests/kernels/batch_routes.h"
#include "tests/kernels/garbage.h"
#include "tools/reference/call_tensors.h"
#include "tools/reference/operators.h"

namespace kernelgen {
namespace {

using harness::HostTensor;
using harness::StagedCall;
using harness::TensorSet;
using testing::AllOf;
using testing::HasSubstr;

constexpr std::string_view kRopeAppend =
    R"({"op": "kv_append", "num_kv_heads": 2, "head_dim": 128, "page_size": 12, "rope": "half", "num_heads": 8})";

TensorSet with_entry(TensorSet inputs, const std::string& name, std::int64_t index, double value) {
  inputs.at(name).set(index, value);
  return inputs;
}

// The host's check must agree.
void expect_fault(const Rig& rig, const TensorSet& inputs, std::string_view text, harness::LengthHints hints = {}) {
  const std::string_view op = std::visit([](const auto& spec) { return spec.kOp; }, rig.spec().op);
  EXPECT_THAT(rig.run(inputs, hints).fault, AllOf(HasSubstr(formatted("launch of {} had", op)), HasSubstr(text)));
  error_message(ErrorKind::kBadInput, [&] { harness::check_inputs(rig.spec(), inputs); });
}

using MetadataFaults = OnEveryBatchRoute;

TEST_P(MetadataFaults, NameAnOffsetPastTheRows) {
  const HostTensor& offsets = valid.at(route.offsets());
  const std::int64_t last = offsets.size(0) - 1;
  const std::int64_t rows = valid.at(valid.contains("q") ? "q" : "indices").size(0);
  expect_fault(rig, with_entry(valid, route.offsets(), last, static_cast<double>(rows + 1)),
               formatted("{}[{}] is {}, but must be at most {};", route.offsets(), last, rows + 1, rows), route.hints);
  expect_fault(rig, with_entry(valid, route.offsets(), 0, -1),
               formatted("{}[0] is -1, but must be at least 0;", route.offsets()), route.hints);
  rig.check(valid, route.hints);
}

TEST_P(MetadataFaults, AreThoseThatTheHostWouldRefuse) {
  for (const TensorSignature& tensor : rig.spec().signature) {
    if (tensor.role != TensorRole::kMetadata || tensor.optional || tensor.name == route.offsets()) continue;
    harness::Random random(quick_hash(tensor.name));
    for (int round = 0; round < 4; ++round) {
      TensorSet inputs = valid;
      spoil(inputs.at(std::string(tensor.name)), random);
      run_spoilt(rig, inputs, tensor.name, route.is_kda() ? "state|conv_state" : kNoRaces, route.hints);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Routes, MetadataFaults, testing::ValuesIn(batch_routes()), name_of_route);

TEST(MetadataFault, IsFoundInAnyEntryOfALongTable) {
  const Rig rig(paged_attention(), {.sm_count = 1});
  const TensorSet valid = rig.random_inputs("batch=40,kv=3+kv=9000");
  const std::int64_t width = valid.at("block_table").size(1);
  const std::int64_t pages = valid.at("k_cache").size(0);
  for (const std::int64_t entry : {0, 255, 256, 562}) {
    expect_fault(rig, with_entry(valid, "block_table", 40 * width + entry, static_cast<double>(pages)),
                 formatted("block_table[40, {}] is {}, but must be at most {};", entry, pages, pages - 1));
  }
}

TEST(MetadataFault, NamesLengthsPagesAndTrees) {
  const Rig paged(paged_attention());
  const TensorSet batch = paged.random_inputs("kv=20+kv=32");
  const std::int64_t capacity = 16 * batch.at("block_table").size(1);
  expect_fault(paged, with_entry(batch, "seq_lens", 1, static_cast<double>(capacity + 1)),
               formatted("seq_lens[1] is {}, but must be at most {};", capacity + 1, capacity));
  expect_fault(paged, with_entry(batch, "block_table", 1, -1), "block_table[0, 1] is -1, but must be at least 0;");

  const Rig tree(csr_tree_attention());
  const TensorSet drafts = tree.random_inputs("q=40,kv=100+q=40,kv=100");
  expect_fault(tree, with_entry(drafts, "cu_seqlens_q", 1, 80), "cu_seqlens_q[1] is 80, but must be at most 64;");
  expect_fault(tree, with_entry(drafts, "kv_last_page_len", 1, 17),
               "kv_last_page_len[1] is 17, but must be at most 16");
  expect_fault(tree, with_entry(drafts, "kv_indices", 9, 999), "kv_indices[9] is 999");
  expect_fault(tree, with_entry(drafts, "kv_indptr", 2, 6), "kv_indptr[2] is 6, but must be at least 7;");
}

TEST(MetadataFault, NamesListedPositionsAndSlotsPastInt32) {
  const Rig sparse(small_sparse_mla());
  const TensorSet listed = sparse.random_inputs("q=2,kv=40+q=3,kv=90");
  expect_fault(sparse, with_entry(listed, "indices", 4 * 70 + 69, 90), "indices[4, 69] is 90, but must be at most 89;");

  const Rig slots(kDsaSlots);
  const TensorSet far = {{"cu_seqlens_q", int32_vector({0, 1})},
                         {"block_table", HostTensor(DType::kInt32, {1, 2}, {0, 59652324})},
                         {"indices", HostTensor(DType::kInt32, {1, 2}, {3, 12})}};
  expect_fault(slots, far, "block_table[0, 1] is 59652324, but must be at most 59652323;");
}

TEST(MetadataFault, NamesStatesAndDrafts) {
  const Rig rig(kda_spec(kKimiLayer, kSpeculative));
  const TensorSet valid = rig.random_inputs("q=2+q=4,pad=9");
  const std::int64_t width = valid.at("state_indices").size(1);
  expect_fault(rig, with_entry(valid, "num_accepted", 1, 0), "num_accepted[1] is 0, but must be at least 1;");
  expect_fault(rig, with_entry(valid, "state_indices", width + 3, 999), "state_indices[1, 3] is 999");
  expect_fault(rig, with_entry(valid, "cu_seqlens", 2, static_cast<double>(width + 3)),
               formatted("cu_seqlens[2] is {}, but must be at most {};", width + 3, width + 2));
}

TEST(MetadataFault, NamesASlotThatAStateWouldGoTo) {
  const Rig rig(kda_spec(kCheckpointedLayer));
  TensorSet valid = rig.random_inputs("q=1+q=64");
  valid.emplace("write_indices", valid.at("state_indices"));
  expect_fault(rig, with_entry(valid, "write_indices", 1, 5), "write_indices[1] is 5, but must be at most 4;");
  expect_fault(rig, with_entry(valid, "checkpoint_indices", 1, 5),
               "checkpoint_indices[1, 0] is 5, but must be at most 4;");
}

TEST(MetadataFault, NamesASlotPastAnyCache) {
  for (const std::string_view spec : std::initializer_list<std::string_view>{
           kRopeAppend, R"({"op": "kv_gather", "num_kv_heads": 2, "head_dim": 128, "page_size": 12})",
           R"({"op": "mla_append", "page_size": 12})", R"({"op": "dsa_append", "page_size": 12})",
           R"({"op": "dsa_gather", "page_size": 12})"}) {
    const Rig rig(spec);
    TensorSet inputs = rig.random_inputs("q=4");
    inputs.at("slot_mapping") = HostTensor(DType::kInt64, {4}, {0, -7, 1, 0x1p32});
    expect_fault(rig, inputs, "slot_mapping[3] is 4294967296, but must be at most");
  }
}

TEST(MetadataFault, NamesAPositionPastTheAnglesUnlessItsRowIsPadding) {
  const Rig rig(kRopeAppend);
  const TensorSet valid = rig.random_inputs("q=4");
  const std::int64_t rows = valid.at("cos_sin").size(0);
  TensorSet wrong = with_entry(valid, "positions", 2, static_cast<double>(rows));
  wrong.at("slot_mapping") = int32_vector({3, 2, 1, 0});
  expect_fault(rig, wrong, formatted("positions[2] is {}, but must be at most {};", rows, rows - 1));
  expect_fault(rig, with_entry(wrong, "slot_mapping", 2, -1), formatted("positions[2] is {},", rows));
  wrong.at("positions").set(2, -1);
  expect_fault(rig, wrong, "positions[2] is -1, but must be at least 0;");
  const TensorSet padded = with_entry(wrong, "slot_mapping", 2, -1);
  EXPECT_EQ(rig.run(padded).fault, "");
  harness::check_inputs(rig.spec(), padded);
}

TEST(MetadataFault, NamesACopiedPageUnlessItsPairIsPadding) {
  const Rig rig(R"({"op": "kv_copy_pages", "page_bytes": 64})");
  const auto pairs = [](const std::vector<double>& sources, const std::vector<double>& targets) {
    return TensorSet{
        {"pages", HostTensor(DType::kUint8, {4, 64})}, {"src", int32_vector(sources)}, {"dst", int32_vector(targets)}};
  };
  expect_fault(rig, pairs({0, 4}, {1, 2}), "src[1] is 4, but must be at most 3;");
  expect_fault(rig, pairs({0, 3}, {9, 2}), "dst[0] is 9, but must be at most 3;");
  rig.check(pairs({-1, 99, 0}, {99, -1, 1}));
}

TEST(MetadataFault, IsNotRaisedByWhatNoLiveRowNeeds) {
  const Rig windowed(windowed_attention());
  TensorSet inputs = windowed.random_inputs("kv=700+q=0,kv=40+kv=17+kv=0,pad=2");
  const std::int64_t width = inputs.at("block_table").size(1);
  for (const std::int64_t entry : {std::int64_t{26}, width, 2 * width + 2, 3 * width}) {
    inputs.at("block_table").set(entry, 1 << 30);
  }
  EXPECT_EQ(windowed.run(with_entry(inputs, "seq_lens", 1, -5)).fault, "");
  harness::check_inputs(windowed.spec(), with_entry(inputs, "seq_lens", 1, -5));
  expect_fault(windowed, with_entry(inputs, "block_table", 27, -1), "block_table[0, 27] is -1");

  const Rig sparse(small_sparse_mla());
  TensorSet listed = sparse.random_inputs("kv=40+kv=30");
  listed.at("indices").write(0, std::vector<double>(70, 3));
  listed = with_entry(with_entry(listed, "block_table", 1, -1), "seq_lens", 1, 0);
  EXPECT_EQ(sparse.run(listed).fault, "");
  harness::check_inputs(sparse.spec(), listed);

  const Rig drafts(kda_spec(kKimiLayer, kSpeculative));
  TensorSet padded = with_entry(drafts.random_inputs("q=2+q=4"), "num_accepted", 0, 0);
  padded.at("state_indices").write(0, std::vector<double>(padded.at("state_indices").size(1), -1));
  EXPECT_EQ(drafts.run(padded).fault, "");
  harness::check_inputs(drafts.spec(), padded);
}

class FaultyLaunch : public testing::Test {
 protected:
  void upload_lengths(double first) { upload(staged, "seq_lens", int32_vector({first, 32})); }

  const Rig rig{paged_attention()};
  const TensorSet inputs = rig.random_inputs("kv=20+kv=32");
  TensorSet tensors = harness::with_outputs(rig.spec(), inputs);
  StagedCall staged = rig.stage(tensors);
};

TEST_F(FaultyLaunch, FailsTheContextsNextCallOnceAndNoOtherContexts) {
  const Rig other(paged_attention());
  const auto merge = rig.engine().load(parse_spec(R"({"op": "merge_attention", "num_heads": 2, "head_dim": 16})"));
  TensorSet parts =
      harness::with_outputs(merge->spec(), harness::random_inputs(merge->spec(), parse_workload("q=2"), 1));
  StagedCall next(rig.engine(), *merge, rig.device(), parts);
  upload_lengths(-3);
  staged.run();
  other.check(inputs);
  EXPECT_THAT(error_message(ErrorKind::kBadInput, [&] { next.launch(); }), HasSubstr("seq_lens[0] is -3"));
  next.run();
  EXPECT_EQ(rig.take_fault(), "");
}

TEST_F(FaultyLaunch, IsFoundAfterAnyReplayAndTheFirstIsKept) {
  const CapturedGraph graph(staged.stream(), [&] { staged.launch(); });
  const auto replay_with = [&](double length) {
    upload_lengths(length);
    graph.replay();
    staged.finish();
  };
  for (const double first : {-1, -2}) {
    replay_with(first);
    replay_with(-9);
    EXPECT_THAT(rig.take_fault(), HasSubstr(formatted("seq_lens[0] is {},", first)));
    replay_with(20);
    EXPECT_EQ(rig.take_fault(), "");
    rig.expect_right(inputs, tensors);
  }
}

}  // namespace
}  // namespace kernelgen
