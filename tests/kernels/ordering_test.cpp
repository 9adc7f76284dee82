// The kernels hold in any order of blocks and warps, and the simulator sees their ordering broken.

#include <deque>

#include "tests/kernels/attention_specs.h"
#include "tests/kernels/kda_routes.h"
#include "tools/reference/call_tensors.h"
#include "tools/reference/operators.h"

namespace kernelgen {
namespace {

using testing::HasSubstr;

constexpr std::string_view kIndexer =
    R"({"op": "dsa_index", "num_heads": 3, "topk": 20, "page_size": 5, "dtype": "fp16", "workspace_mib": 1})";
constexpr std::string_view kLongRow = "kv=33000";

class Ordering : public testing::Test {
 protected:
  void SetUp() override {
    if (testing_on_gpu()) GTEST_SKIP() << "only the simulator has these checks";
  }

  // Runs a call with one kernel's PTX edited, and gives the fault.
  static std::string fault_with(std::string_view spec_json, std::string_view workload, const std::string& kernel,
                                const std::function<void(std::string& ptx)>& edit) {
    static std::function<void(std::string&)> current_edit;
    current_edit = [&](std::string& ptx) {
      if (ptx.find(".entry " + kernel + "(") != std::string::npos) edit(ptx);
    };
    // Kernels stay loaded under their driver's address, so each edit has a driver of its own.
    static std::deque<Driver> drivers;
    Driver& driver = drivers.emplace_back(sim::driver());
    driver.module_load_data = [](CUmodule* module, const void* image) {
      std::string ptx = static_cast<const char*>(image);
      current_edit(ptx);
      return sim::driver().module_load_data(module, ptx.c_str());
    };

    const Target& target = parse_target("sm_90a");
    const auto engine = std::make_shared<Engine>(
        EngineOptions{.cache = {.folder = shared_test_cache()}, .target = &target, .gpu_driver = &driver});
    const auto op = engine->load(parse_spec(spec_json));
    harness::TensorSet tensors =
        harness::with_outputs(op->spec(), harness::random_inputs(op->spec(), parse_workload(workload), 1));
    const kernelgen_device device{KERNELGEN_DEVICE_CUDA, sim::device_ordinal(target, target.usual_sm_count)};
    try {
      harness::StagedCall(*engine, *op, device, tensors, {}).run();
    } catch (const Error& error) {
      return error.what();
    }
    return "";
  }
};

TEST_F(Ordering, ALastBlockNeedsItsCounterToReleaseAndAcquire) {
  for (const char* weaker : {"atom.acquire", "atom.release"}) {
    const auto weaken = [&](std::string& ptx) { ptx.replace(ptx.find("atom.acq_rel"), 12, weaker); };
    EXPECT_THAT(fault_with(paged_attention(), "kv=900", "attention_decode", weaken), HasSubstr("race between blocks"));
    EXPECT_THAT(fault_with(kIndexer, kLongRow, "dsa_select", weaken), HasSubstr("race between blocks"));
  }
}

TEST_F(Ordering, TheCombineKernelCannotReadPartialsAsConstants) {
  const auto as_constants = [](std::string& ptx) {
    for (std::size_t at = 0; (at = ptx.find("ld.global.v", at)) != std::string::npos;) ptx.insert(at += 9, ".nc");
  };
  EXPECT_THAT(fault_with(paged_attention(), "q=9,kv=900", "attention_combine", as_constants),
              testing::ContainsRegex("non-coherent load of written memory: .* of workspace .* this call wrote"));
}

TEST_F(Ordering, NoOrderOfBlocksAndWarpsChangesABit) {
  struct Case {
    std::string spec;
    std::string_view target;
    std::string_view workload;
    Choices choices = {};
  };
  constexpr std::string_view kMixed = "q=150,kv=300+q=3,kv=700+kv=1500";
  for (const auto& [spec, target, workload, choices] : std::vector<Case>{
           {paged_attention(), "sm_80", kMixed},
           {paged_attention(), "sm_90a", kMixed},
           {paged_attention(), "sm_90a", "kv=900+kv=70+kv=300"},
           {paged_attention(), "sm_90a", "q=60,kv=2500+kv=300"},
           {document_attention(), "sm_90a", "q=200+q=90"},
           {kda_spec(kKimiLayer), "sm_90a", "q=100+q=1+q=20", {{"route", "spread"}}},
           {kda_spec(kGatedDeltaLayer), "sm_90a", "q=20+q=1"},
           {std::string(kIndexer), "sm_90a", "q=3,kv=700+kv=33000"},
       }) {
    const Rig rig(spec, {.target = target, .sm_count = 6, .choices = choices});
    const harness::TensorSet inputs = rig.random_inputs(workload);
    const Outcome in_order = rig.check(inputs);
    for (const char* seed : {"1", "2"}) {
      const ScopedVariable order("KERNELGEN_SIM_SEED", seed);
      for (const auto& [name, tensor] : rig.run(inputs).tensors)
        EXPECT_TRUE(tensor.bytes() == in_order.tensors.at(name).bytes()) << name << " of " << spec << ", seed " << seed;
    }
  }
}

}  // namespace
}  // namespace kernelgen
