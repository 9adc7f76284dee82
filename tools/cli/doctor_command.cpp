#include "compiler/cache_folder.h"
#include "compiler/nvrtc.h"
#include "support/environment.h"
#include "support/error.h"
#include "tools/cli/common_options.h"
#include "tools/cli/destinations.h"
#include "tools/cli/layer_check.h"

namespace kernelgen::cli {
namespace {

constexpr int kLabelWidth = 16;

// Examines one thing at a time, so that one that is missing does not hide the rest.
class Examination {
 public:
  explicit Examination(const CommonOptions& common)
      : common_(common), compiles_(!common.no_compile && !environment_flag("KERNELGEN_NO_COMPILE")) {}

  Report report() && {
    report_.json.set("version", kernelgen_version());
    add_line("kernelgen", kernelgen_version());
    examine_gpus();
    examine_target();
    examine_nvrtc();
    examine_cache();
    examine_layers();
    report_.json.set("ok", report_.failures.empty());
    return report_;
  }

 private:
  void add_line(std::string_view label, std::string_view text) {
    report_.text += formatted("{:{}}", label, kLabelWidth);
    for (const char letter : text) {
      report_.text += letter;
      if (letter == '\n') report_.text.append(kLabelWidth, ' ');
    }
    report_.text += '\n';
  }

  // Runs `examine`; if it fails, the reason becomes the finding.
  template <class Examine>
  bool attempt(const char* key, std::string_view label, Examine examine) {
    try {
      examine();
      return true;
    } catch (const Error& error) {
      report_.json.set(key, JsonObject().set("usable", false).set("problem", error.what()));
      add_line(label, error.what());
      return false;
    }
  }

  void examine_gpus() {
    std::vector<DeviceProperties> gpus;
    attempt("driver", "driver", [&] {
      gpus = list_gpus(common_);
      if (gpus.empty()) fail(ErrorKind::kUnavailable, "the CUDA driver finds no GPU");
      driver_version_ = gpus.front().driver_version;
      const std::string version = formatted("{}.{}", driver_version_ / 1000, driver_version_ % 1000 / 10);
      report_.json.set("driver", JsonObject().set("usable", true).set("cuda_version", version));
      add_line("driver", "CUDA " + version);
    });
    std::vector<JsonObject> listed;
    listed.reserve(gpus.size());
    for (const DeviceProperties& gpu : gpus) listed.push_back(describe_gpu(formatted("cuda:{}", listed.size()), gpu));
    report_.json.set("gpus", listed);
    if (gpus.empty()) add_line("GPUs", "none; kernels run on the simulator");
  }

  JsonObject describe_gpu(const std::string& device, const DeviceProperties& gpu) {
    const std::string capability = formatted("{}.{}", gpu.capability / 10, gpu.capability % 10);
    add_line(device, formatted("{}, compute capability {}, {} SMs", gpu.name, capability, gpu.sm_count));
    return JsonObject()
        .set("device", device)
        .set("name", gpu.name)
        .set("capability", capability)
        .set("sms", gpu.sm_count);
  }

  void examine_target() {
    const bool found = attempt("target", "target", [&] {
      const std::string_view arch = targets_to_compile(common_).front()->name;
      report_.json.set("target", JsonObject().set("usable", true).set("arch", arch));
      add_line("target", arch);
    });
    if (!found) report_.failures.push_back(formatted("--device {} cannot be used", common_.device));
  }

  void examine_nvrtc() {
    const bool found = attempt("nvrtc", "NVRTC", [&] {
      const NvrtcInfo nvrtc = probe_nvrtc(driver_version_);
      report_.json.set("nvrtc", JsonObject().set("usable", true).set("build", nvrtc.build).set("path", nvrtc.path));
      add_line("NVRTC", formatted("{} at {}", nvrtc.build, nvrtc.path));
    });
    if (!found && compiles_) report_.failures.emplace_back("without NVRTC, only kernels that are in the cache can run");
  }

  void examine_cache() {
    const bool writable = attempt("cache", "cache folder", [&] {
      const std::optional<CacheFolder> folder = resolve_cache_folder(common_.cache_dir);
      if (!folder) fail(ErrorKind::kIo, "{}; set one, or pass --cache-dir", kNoCacheFolder);
      if (const auto reason = why_untrusted(*folder)) fail(ErrorKind::kIo, "{}", *reason);
      const std::string path = folder->path;
      if (const auto reason = why_unwritable(path)) fail(ErrorKind::kIo, "{} cannot be written: {}", path, *reason);
      report_.json.set("cache", JsonObject().set("usable", true).set("folder", path));
      add_line("cache folder", path + " (writable)");
    });
    if (!writable && compiles_) report_.failures.emplace_back("without a cache folder, every process compiles afresh");
  }

  void examine_layers() {
    std::vector<JsonObject> listed;
    for (const auto& [path, problem] : check_layers()) {
      listed.push_back(JsonObject().set("path", path).set("usable", !problem));
      add_line("cache layer", formatted("{} ({})", path, problem.value_or("sound")));
      if (!problem) continue;
      listed.back().set("problem", *problem);
      report_.failures.push_back(formatted("{}, in KERNELGEN_CACHE_PATH, cannot be used whole", path));
    }
    report_.json.set("layers", listed);
  }

  const CommonOptions& common_;
  bool compiles_;  // if not, neither NVRTC nor a writable cache is needed
  int driver_version_ = 0;
  Report report_;
};

}  // namespace

Report doctor_command(const CommonOptions& common) { return Examination(common).report(); }

}  // namespace kernelgen::cli
