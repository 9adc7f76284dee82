#include "tests/runtime/sim/planted.h"

namespace kernelgen::sim {
namespace {

Outcome run_with(const Planted& planted, const std::string& filling, Snippet snippet) {
  snippet.body += std::string(planted.body).replace(planted.body.find('?'), 1, filling);
  snippet.threads = planted.threads.value_or(snippet.threads);
  snippet.blocks = planted.blocks;
  return run(snippet);
}

}  // namespace

void expect_caught(const std::vector<Planted>& cases, const Snippet& setting) {
  for (const Planted& planted : cases) {
    SCOPED_TRACE(planted.name);
    const Outcome faulty = run_with(planted, planted.faulty, setting);
    EXPECT_EQ(faulty.result, planted.result);
    EXPECT_THAT(faulty.fault, testing::HasSubstr(planted.story));
    EXPECT_EQ(run_with(planted, planted.mended, setting).fault, "");
  }
}

}  // namespace kernelgen::sim
