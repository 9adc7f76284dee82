// Opening the driver, and the devices and contexts that the runtime works in.

#include "tests/runtime/stub_fixture.h"

namespace kernelgen {
namespace {

using testing::AllOf;
using testing::Each;
using testing::ElementsAre;
using testing::Field;
using testing::HasSubstr;
using testing::IsEmpty;

class DriverLoader : public OnStubDriver {
 protected:
  static std::string failure() { return error_message(ErrorKind::kUnavailable, open_cuda_driver); }
};

TEST_F(DriverLoader, AsksForNothingNewerThanCuda12) {
  EXPECT_THAT(gpu.versions_asked, Each(testing::Pair(testing::_, AllOf(testing::Ge(2000), testing::Le(12000)))));
  EXPECT_EQ(gpu.versions_asked.at("cuCtxGetDevice"), 2000);
  // Earlier versions of these take 32-bit addresses.
  EXPECT_EQ(gpu.versions_asked.at("cuMemAlloc"), 3020);
  EXPECT_EQ(gpu.versions_asked.at("cuMemcpyDtoHAsync"), 3020);
}

TEST_F(DriverLoader, TakesANullPointerForAMissingFunction) {
  gpu.null_symbol = "cuCtxGetId";
  EXPECT_THAT(failure(), AllOf(HasSubstr(KERNELGEN_STUB_DRIVER), HasSubstr("too old: it lacks cuCtxGetId")));
}

TEST_F(DriverLoader, SaysWhyTheDriverDidNotStart) {
  gpu.init_result = CUDA_ERROR_NO_DEVICE;
  EXPECT_THAT(failure(), HasSubstr("did not start: the stub's excuse (CUDA error 100)"));
}

TEST_F(DriverLoader, RefusesALibraryThatIsNoDriver) {
  driver_path.assign("libm.so.6");
  EXPECT_THAT(failure(), HasSubstr("lacks cuGetProcAddress_v2"));
}

TEST_F(DriverLoader, SaysWhereItLookedAndWhatToInstall) {
  const TemporaryFolder folder;
  driver_path.assign(folder / "libcuda.so.1");
  EXPECT_THAT(failure(),
              AllOf(HasSubstr((folder / "libcuda.so.1: not found").string()), HasSubstr("Install NVIDIA's")));
}

using Devices = OnStubDriver;

TEST_F(Devices, LoadEachCubinOnceAndNoPtx) {
  op->prepare(kFirstGpu);
  load()->prepare(kFirstGpu);
  op->launch(batch(300, 4).call);
  EXPECT_EQ(gpu.modules.size(), op->compile(parse_target("sm_80")).size());
  EXPECT_THAT(gpu.modules, Each(Field(&stub::Module::magic, "\177ELF")));
}

TEST_F(Devices, EachGetKernelsAndPlansOfTheirOwn) {
  for (const kernelgen_device device : {kFirstGpu, kSecondGpu, kFirstGpu, kSecondGpu}) {
    const EditableCall decode = batch(500, 500, device);
    op->launch(decode.call);
    const stub::Gpu& expected = gpu.gpus.at(device.index);
    EXPECT_EQ(gpu.last_launch.context_id, expected.primary.id);
    const CallReport::Launch first = op->describe(decode.call).launches.at(0);
    EXPECT_EQ(first.kernel.kernel->target->capability, expected.capability);
    EXPECT_EQ(first.blocks % expected.sm_count, 0);
  }
  EXPECT_THAT(gpu.context_stack, IsEmpty());
}

TEST_F(Devices, GetThePortableKernelsOnRequest) {
  const auto target_of = [](int capability, EngineOptions options) {
    return Engine(std::move(options)).target_for({.capability = capability}).name;
  };
  EXPECT_EQ(target_of(90, {}), "sm_90a");
  EXPECT_EQ(target_of(90, {.portable = true}), "sm_90");
  EXPECT_EQ(target_of(86, {.target = &parse_target("sm_80"), .portable = true}), "sm_80");
  for (const int other : {80, 87, 89, 103, 120}) EXPECT_EQ(target_of(other, {.portable = true}), target_of(other, {}));
}

TEST_F(Devices, UseTheCallersContextAndStream) {
  EditableCall decode = batch();
  op->launch(decode.call);
  stub::Context callers = stub::new_context(0);
  gpu.context_stack = {&callers};
  decode.call.stream = &callers;
  op->launch(decode.call);
  EXPECT_EQ(gpu.last_launch.context_id, callers.id);
  EXPECT_EQ(gpu.last_launch.stream, decode.call.stream);
  EXPECT_THAT(gpu.context_stack, ElementsAre(&callers));
}

TEST_F(Devices, TellANewContextFromADeadOneAtItsAddress) {
  stub::Context callers{};
  gpu.context_stack = {&callers};
  for (int life = 0; life < 2; ++life) {
    callers = stub::new_context(0);
    op->launch(batch().call);
    EXPECT_EQ(gpu.last_launch.context_id, callers.id);
  }
}

// An operator's latest launch block is tried before the call's device is looked at.
TEST_F(Devices, ARepeatedShapeFollowsItsTensorsAndTheCurrentContext) {
  stub::Context callers = stub::new_context(0);
  const auto context_used = [&](kernelgen_device device) {
    op->launch(batch(4, 4, device).call);
    return gpu.last_launch.context_id;
  };
  gpu.context_stack = {&callers};
  EXPECT_EQ(context_used(kFirstGpu), callers.id);
  EXPECT_EQ(context_used(kSecondGpu), gpu.gpus[1].primary.id);
  EXPECT_EQ(context_used(kSecondGpu), gpu.gpus[1].primary.id);
  EXPECT_EQ(context_used(kFirstGpu), callers.id);
  gpu.context_stack.clear();
  EXPECT_EQ(context_used(kFirstGpu), gpu.gpus[0].primary.id);
}

TEST_F(Devices, PutBackAContextOfAnotherGpuEvenAfterAFailure) {
  stub::Context callers = stub::new_context(1);
  gpu.context_stack = {&callers};
  gpu.launch_result = CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES;
  EXPECT_EQ(error_message(ErrorKind::kDevice, [&] { op->launch(batch().call); }),
            "launching attention_decode failed: the stub's excuse (CUDA error 701)");
  EXPECT_EQ(gpu.last_launch.context_id, gpu.gpus[0].primary.id);
  EXPECT_THAT(gpu.context_stack, ElementsAre(&callers));
}

TEST_F(Devices, ThatCannotServeAreNamed) {
  EXPECT_EQ(error_message(ErrorKind::kBadInput, [&] { op->prepare({KERNELGEN_DEVICE_CUDA, 2}); }),
            "there is no device cuda:2; the driver sees 2 GPUs");
  EXPECT_THAT(error_message(ErrorKind::kBadInput, [&] { op->prepare({10, 0}); }), HasSubstr("the device type is 10"));
  EXPECT_EQ(error_message(ErrorKind::kBadInput, [&] { load({.target = &parse_target("sm_86")})->prepare(kFirstGpu); }),
            "kernels for sm_86 cannot run on Stub 0, whose compute capability is 8.0");
  gpu.gpus[1].capability = 75;
  EXPECT_THAT(error_message(ErrorKind::kUnavailable, [&] { op->prepare(kSecondGpu); }), HasSubstr("capability 7.5"));
}

}  // namespace
}  // namespace kernelgen
