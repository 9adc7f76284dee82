// `kernelgen explain` must agree with what `run` does, and with what the kernels do.
#include <nlohmann/json.hpp>
#include <sstream>

#include "codegen/attention/sm80.h"
#include "support/occupancy.h"
#include "tests/kernels/attention_specs.h"
#include "tests/kernels/test_cache.h"
#include "tests/tools/cli_fixture.h"
#include "tools/cli/explain/mask_picture.h"
#include "tools/reference/call_tensors.h"

namespace kernelgen::cli {
namespace {

using harness::HostTensor;
using harness::TensorSet;
using nlohmann::json;
using testing::AllOf;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

std::string attention(std::string_view fields) { return attention_spec(formatted(R"("head_dim": 32, {})", fields)); }

// Groups of 3 and of 20 heads, which no tile holds a whole number of.
constexpr std::string_view kWindow = R"("num_heads": 3, "num_kv_heads": 1, "page_size": 16, "sliding_window": 150)";
constexpr std::string_view kDocuments =
    R"("num_heads": 40, "num_kv_heads": 2, "page_size": 16, "page_table": "csr", "inputs": {"document": "int32"},
       "mask": "document[q_pos] == document[kv_pos] || kv_pos < 4 * head - 60 * seq")";
constexpr std::string_view kTree = R"("num_heads": 2, "tree_mask": true)";
constexpr std::string_view kTreeInWindow = R"("num_heads": 2, "tree_mask": true, "sliding_window": 170)";

class Explain : public CliTest {
 protected:
  void use_spec(std::string_view text) const { write_file_atomically(folder / "spec.json", text); }

  json report_of(const std::string& arguments) const {
    const Outcome outcome = kernelgen(arguments + " --json", "KERNELGEN_CACHE_DIR=" + shared_test_cache().string());
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return json::parse(outcome.out);
  }

  // Over every sequence and KV head.
  std::int64_t pictured_flops(const AttentionSpec& spec, const std::string& call, std::size_t sequences) const {
    std::int64_t flops = 0;
    for (std::size_t sequence = 0; sequence < sequences; ++sequence) {
      for (int head = 0; head < spec.num_heads; head += spec.group_size()) {
        const std::string flags = formatted(" --no-compile --sequence {} --head {}", sequence, head);
        const json tiles = report_of("explain " + call + flags).at("mask").at("tiles");
        const auto count = [&](const char* field) { return tiles.at(field).get<std::int64_t>(); };
        flops += (count("whole") + count("masked")) * count("rows") * count("keys") * 4 * spec.head_dim;
      }
    }
    return flops;
  }

  void expect_agreement_with_run(std::string_view spec_text, std::string_view shape) const {
    use_spec(spec_text);
    const std::string call = formatted("spec.json --shape {} --sm-count 4 --max-kv-len 1000", shape);
    const json ran = report_of("run " + call);
    const json explained = report_of("explain --no-compile " + call);
    for (const char* field : {"shape_hash", "workspace_bytes", "launches"}) {
      EXPECT_EQ(explained.at(field), ran.at(field)) << shape;
    }
    const auto spec = std::get<AttentionSpec>(parse_spec(spec_text).op);
    EXPECT_EQ(pictured_flops(spec, call, parse_workload(shape).sequences.size()), ran.at("counters").at("mma_flops"))
        << shape;
  }
};

TEST_F(Explain, MultipliedTilesAreTheSimulatorsFlopsForAWindow) {
  expect_agreement_with_run(windowed_attention(), "q=333,kv=400+q=30,kv=500");
  expect_agreement_with_run(windowed_attention(), "q=1,kv=777+q=1,kv=5");
}

TEST_F(Explain, MultipliedTilesAreTheSimulatorsFlopsForAnExpression) {
  expect_agreement_with_run(attention(kDocuments), "q=70,kv=600+q=3,kv=450");
}

TEST_F(Explain, ResourcesAreThoseOfTheCompiledKernels) {
  use_spec(R"({"op": "kv_gather", "num_kv_heads": 2, "head_dim": 64, "page_size": 16})");
  const json explained = report_of("explain spec.json --arch sm_86").at("kernels").at(0);
  const json compiled = report_of("compile spec.json --arch sm_86").at("kernels").at(0);
  for (const char* field : {"name", "key", "registers", "spill_bytes", "shared_bytes"}) {
    EXPECT_EQ(explained.at(field), compiled.at(field));
  }
  EXPECT_GT(explained.at("occupancy").at("by_registers"), 0);
  EXPECT_EQ(explained.at("occupancy").at("blocks"), 16);
  EXPECT_THAT(explained.at("tiles").get<std::string>(), HasSubstr("4 head vectors"));
}

TEST_F(Explain, NeedsNeitherNvrtcNorMemoryForTheTensors) {
  const Outcome outcome = kernelgen("explain spec.json --shape batch=100,q=1024k", "KERNELGEN_NVRTC=/nowhere");
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(outcome.out, AllOf(testing::ContainsRegex("causal +true"), HasSubstr("[P, 16, 2, 64]"),
                                 HasSubstr("Registers are unknown"), HasSubstr("NVRTC"), HasSubstr("attention_prefill"),
                                 testing::ContainsRegex("Tiles, estimated: .*\\((49|50)\\..%\\) skipped")));
  std::istringstream lines(outcome.out);
  for (std::string line; std::getline(lines, line);) {
    EXPECT_LE(line.size(), 100) << line;
  }
}

TEST_F(Explain, DrawsTheValuesOfAFile) {
  use_spec(attention(R"("name": "<a & b>", "num_heads": 1, "tree_mask": true, "inputs": {"first": "int32"},
                        "mask": "kv_pos >= first[seq]")"));
  TensorSet values;
  values.emplace("first", HostTensor(DType::kInt32, {2}, {0, 1}));
  harness::write_safetensors(folder / "some.st", values);
  values.emplace("tree_mask", HostTensor(DType::kInt64, {4}, {1, 0b001, 0b011, 0b101}));
  harness::write_safetensors(folder / "all.st", values);

  const std::string command = "explain spec.json --no-compile --shape q=1+q=3,kv=20 --sequence 1 --inputs ";
  const json mask = report_of(command + "all.st --svg mask.svg").at("mask");
  EXPECT_THAT(mask.at("picture").at("lines"),
              ElementsAre("-+++++++++++++++++--", "-++++++++++++++++++-", "-+++++++++++++++++-+"));
  EXPECT_THAT(read_file(folder / "mask.svg"),
              AllOf(HasSubstr("&#60;a &#38; b&#62;"), HasSubstr("M1 0H18v1H1"), Not(HasSubstr("Sample"))));
  EXPECT_THAT(kernelgen(command + "some.st").out, HasSubstr("Sample values stand in for tree_mask;"));
}

TEST_F(Explain, AFileOfAWholeCallGivesTheShape) {
  for (const std::string_view fields : {kWindow, kDocuments, kTree}) {
    use_spec(attention(fields));
    const char* const shape = "q=5,kv=9+q=30,kv=100";
    harness::write_safetensors(folder / "call.st",
                               harness::random_inputs(parse_spec(attention(fields)), parse_workload(shape), 0));
    const std::string command = "explain spec.json --no-compile --sequence 1 ";
    const json of_file = report_of(command + "--inputs call.st");
    const json of_shape = report_of(command + "--shape " + shape);
    EXPECT_EQ(of_file.at("shape_hash"), of_shape.at("shape_hash"));
    EXPECT_EQ(of_file.at("mask").at("picture"), of_shape.at("mask").at("picture"));
  }
  expect_failure(2, "explain spec.json --inputs call.st --shape q=1", "--shape cannot be used");
}

TEST_F(Explain, RefusesBeforeItCompiles) {
  use_spec(attention(kDocuments));
  for (const auto& [file, name] : {std::pair{"floats.st", "document"}, {"misspelt.st", "documnet"}}) {
    TensorSet values;
    values.emplace(name, HostTensor(DType::kFp32, {4}));
    harness::write_safetensors(folder / file, values);
  }
  expect_failure(2, "explain spec.json --inputs floats.st", "document: the dtype is fp32, but must be int32");
  expect_failure(2, "explain spec.json --inputs misspelt.st", R"(did you mean "document"?)");
  expect_failure(2, "explain spec.json --head 40", "--head is 40, but the spec's heads are 0 to 39");
  expect_failure(2, "explain spec.json --shape batch=2 --sequence 2", "--sequence is 2, but batch=2 has 2 sequences");
  expect_failure(2, "explain spec.json --shape q=0 --svg mask.svg", "--svg has nothing to draw");
  expect_failure(2, "explain spec.json --svg nowhere/mask.svg", "cannot write nowhere/mask.svg");
  expect_failure(2, "explain spec.json --svg spec.json", "--svg would overwrite spec.json");
  use_spec(R"({"op": "kv_copy_pages", "page_bytes": 64})");
  expect_failure(2, "explain spec.json --svg mask.svg", "kv_copy_pages has no mask");
  EXPECT_FALSE(std::filesystem::exists(folder / "mask.svg") || std::filesystem::exists(folder / "cache"));
}

TEST(DenseShape, IsThatOfEachOperatorsRandomInputs) {
  const Workload workload = parse_workload("q=5,kv=40+q=17+q=1,kv=3,pad=2");
  for (const std::string& text : std::vector<std::string>{
           attention(kWindow), attention(kDocuments), attention(kTree),
           R"({"op": "merge_attention", "num_heads": 2, "head_dim": 16})",
           R"({"op": "kda", "num_heads": 1, "head_dim": 32, "state_layout": "vk", "conv_width": 4})",
           R"({"op": "kda", "num_heads": 1, "head_dim": 32, "state_layout": "kv", "speculative": true})",
           R"({"op": "kv_append", "num_kv_heads": 1, "head_dim": 16, "page_size": 4, "rope": "half", "num_heads": 2})",
           R"({"op": "kv_gather", "num_kv_heads": 2, "head_dim": 16, "page_size": 4, "kv_dtype": "fp8_e4m3"})",
           R"({"op": "kv_copy_pages", "page_bytes": 64})"}) {
    const Spec spec = parse_spec(text);
    const CallShape planned = dense_shape(spec, workload);
    const CallShape made =
        harness::shape_of(spec, harness::with_outputs(spec, harness::random_inputs(spec, workload, 0)));
    EXPECT_TRUE(planned.bytes(kMaxTensors) == made.bytes(kMaxTensors)) << text;
  }
}

void expect_tiles_fit_their_elements(const SequenceMask& mask, std::array<int, 3>& elements_by_treatment) {
  for (int token = 0; token < mask.q_len(); ++token) {
    for (int key = 0; key < mask.kv_len(); ++key) {
      const Treatment treatment = mask.treatment_at(token, key);
      ++elements_by_treatment.at(static_cast<std::size_t>(treatment));
      if (treatment == (mask.visible(token, key) ? Treatment::kSkipped : Treatment::kWhole)) {
        FAIL() << "token " << token << ", key " << key;
      }
    }
  }
}

TEST(SequenceMask, NoSkippedTileHasAVisibleElementAndNoWholeOneAHiddenElement) {
  for (const auto& [fields, shape] : {std::pair{kWindow, "q=300,kv=280"},
                                      {kDocuments, "q=90,kv=600"},
                                      {kTree, "q=64,kv=200"},
                                      {kTreeInWindow, "q=64,kv=240"}}) {
    const auto spec = std::get<AttentionSpec>(parse_spec(attention(fields)).op);
    const Workload workload = parse_workload(shape);
    const TensorSet values = harness::sample_inputs(spec, workload);
    // Hopper classifies a key tile for all of a block's rows.
    std::vector<kg::attention::Tiling> tilings = {{.row_warps = 1, .warp_rows = 128, .key_warps = 1, .warp_keys = 64}};
    for (const auto configs_of : {prefill_configs, decode_configs, extend_configs}) {
      tilings.push_back(configs_of(spec, default_target()).front().tiling);
    }
    std::array<int, 3> elements_by_treatment{};
    for (const kg::attention::Tiling& tiling : tilings) {
      for (const int head : {0, spec.num_heads - 1}) {
        const SequenceMask mask(spec, tiling, values, {0, 0, workload.sequences[0], head});
        expect_tiles_fit_their_elements(mask, elements_by_treatment);
      }
    }
    EXPECT_THAT(elements_by_treatment, Each(testing::Gt(0))) << fields;
  }
}

TEST(MaskPicture, ANarrowWindowShowsInEveryRowOfALongSequence) {
  const auto spec = std::get<AttentionSpec>(parse_spec(attention(R"("num_heads": 1, "sliding_window": 1)")).op);
  const TensorSet none;
  const SequenceMask mask(spec, prefill_configs(spec, default_target()).front().tiling, none,
                          {0, 0, {100'003, 1'234'567}, 0});
  const MaskPicture picture = terminal_picture_of(mask);
  EXPECT_TRUE(picture.sampled);
  EXPECT_THAT(picture.lines(), Each(testing::MatchesRegex("\\.+-?:+-?\\.*")));
}

TEST(Occupancy, EachResourceCanBeTheLimit) {
  const Target& a100 = parse_target("sm_80");
  // 168 registers leave room for three warps in each partition, and 169 for two.
  EXPECT_EQ(occupancy_of({128, 0, 168}, a100).blocks(), 3);
  EXPECT_EQ(occupancy_of({128, 0, 169}, a100).warps(), 8);
  EXPECT_THAT(occupancy_of({128, 0, 169}, a100).limiting_resources(), ElementsAre("registers"));
  EXPECT_EQ(occupancy_of({128, 81 << 10, 32}, a100).blocks(), 2);
  EXPECT_EQ(occupancy_of({128, (81 << 10) + 1, 32}, a100).blocks(), 1);
  EXPECT_THAT(occupancy_of({128, 81 << 10, {}}, a100).limiting_resources(), ElementsAre("shared memory"));
  EXPECT_EQ(occupancy_of({32, 0, 32}, a100).blocks(), 32);
  EXPECT_EQ(occupancy_of({256, 0, 32}, parse_target("sm_86")).warps(), 48);
  for (const Target& target : all_targets()) {
    EXPECT_EQ(occupancy_of({256, target.max_shared_bytes, 255}, target).blocks(), 1) << target.name;
  }
}

}  // namespace
}  // namespace kernelgen::cli
