#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <future>
#include <vector>

#include "support/bytes.h"
#include "support/files.h"
#include "support/hash.h"
#include "support/shared_library.h"
#include "support/target.h"
#include "tests/support/helpers.h"

namespace kernelgen {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

std::vector<fs::path> contents_of(const TemporaryFolder& folder) {
  return {fs::directory_iterator(folder.path()), fs::directory_iterator()};
}

TEST(Hash, MatchesThePublishedValuesForEmptyInput) {
  EXPECT_EQ(digest_of(std::span<const std::string_view>()).hex(), "af1349b9f5f9a1a6a0404dea36dcc9499bcb25c9");
  EXPECT_EQ(quick_hash(""), 0x2d06800538d394c2U);
}

TEST(Hash, SeesWhereEachPartEnds) {
  EXPECT_EQ(digest_of({"ab", "c"}), digest_of({"ab", "c"}));
  EXPECT_NE(digest_of({"ab", "c"}), digest_of({"a", "bc"}));
  EXPECT_NE(digest_of({"ab", "c"}), digest_of({"ab", "c", ""}));
}

TEST(Bytes, RefusesAStringLongerThanTheRecord) {
  ByteWriter writer;
  writer.put_string("abc");
  EXPECT_EQ(ByteReader(writer.bytes()).get_string(), "abc");
  const std::string cut = writer.bytes().substr(0, writer.bytes().size() - 1);
  EXPECT_THAT(error_message(ErrorKind::kIo, [&] { ByteReader(cut).get_string(); }), HasSubstr("cut short"));
}

TEST(Files, AWriteReplacesTheFileAndLeavesNothingElse) {
  const TemporaryFolder folder;
  for (const std::string& bytes : {std::string("a\0b", 3), std::string(1 << 20, 'x'), std::string()}) {
    write_file_atomically(folder / "é f", bytes);
    EXPECT_EQ(read_file(folder / "é f"), bytes);
  }
  EXPECT_THAT(contents_of(folder), ElementsAre(folder / "é f"));
}

TEST(Files, AWriteFollowsASymbolicLink) {
  const TemporaryFolder folder;
  write_file_atomically(folder / "real", "old");
  fs::create_symlink("real", folder / "link");
  write_file_atomically(folder / "link", "new");
  EXPECT_EQ(read_file(folder / "real"), "new");
}

TEST(Files, AReplacedFileKeepsItsModeAndOwner) {
  const TemporaryFolder folder;
  write_file_atomically(folder / "file", "old");
  fs::create_symlink("file", folder / "link");
  const uid_t owner = ::chown((folder / "file").c_str(), 54'001, -1) == 0 ? 54'001 : ::geteuid();
  for (const mode_t mode : {0600, 0444, 0666, 0750}) {
    ::chmod((folder / "file").c_str(), mode);
    write_file_atomically(folder / "link", "new");
    replace_file(folder / "file", "newer");
    struct stat status{};
    ASSERT_EQ(::stat((folder / "file").c_str(), &status), 0);
    EXPECT_EQ(status.st_mode & ALLPERMS, mode);
    EXPECT_EQ(status.st_uid, owner);
  }
}

TEST(Files, APipeIsWrittenInPlaceAndReadToItsEnd) {
  const TemporaryFolder folder;
  ASSERT_EQ(::mkfifo((folder / "pipe").c_str(), 0600), 0);
  std::string bytes;
  for (int i = 0; i < 100'000; ++i) bytes += std::to_string(i);
  auto writer = std::async(std::launch::async, [&] { write_file_atomically(folder / "pipe", bytes); });
  EXPECT_EQ(read_file(folder / "pipe"), bytes);
  writer.get();
  EXPECT_TRUE(fs::is_fifo(folder / "pipe"));
}

TEST(Files, AWriteThatFailsHalfWayKeepsTheOldFile) {
  const TemporaryFolder folder;
  write_file_atomically(folder / "file", "old");
  rlimit usual{};
  ::getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit small{.rlim_cur = 1 << 20, .rlim_max = usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  ::setrlimit(RLIMIT_FSIZE, &small);
  const std::string message =
      error_message(ErrorKind::kIo, [&] { write_file_atomically(folder / "file", std::string(2 << 20, 'x')); });
  ::setrlimit(RLIMIT_FSIZE, &usual);
  std::signal(SIGXFSZ, handler);

  EXPECT_EQ(message, formatted("cannot write {}: File too large", (folder / "file").string()));
  EXPECT_EQ(read_file(folder / "file"), "old");
  EXPECT_THAT(contents_of(folder), ElementsAre(folder / "file"));
}

TEST(Files, AWrongPathIsBadInput) {
  const TemporaryFolder folder;
  EXPECT_THAT(error_message(ErrorKind::kBadInput, [&] { read_file(folder / "absent"); }),
              HasSubstr("absent: No such file"));
  EXPECT_THAT(error_message(ErrorKind::kBadInput, [&] { read_file(folder.path()); }), HasSubstr("Is a directory"));
  EXPECT_THAT(error_message(ErrorKind::kBadInput, [&] { write_file_atomically(folder / "absent/file", ""); }),
              HasSubstr("absent/file: No such file"));
}

TEST(SharedLibrary, OpensTheFirstCandidateThatExists) {
  const std::vector<std::string> candidates = {"/absent/libm.so.6", "libm.so.6", "libc.so.6"};
  const auto library = SharedLibrary::open_first(candidates, "the maths library", "");
  EXPECT_THAT(library.path(), testing::EndsWith("/libm.so.6"));
  EXPECT_EQ(reinterpret_cast<double (*)(double)>(library.symbol("sqrt"))(9), 3);
  EXPECT_EQ(library.symbol("no_such_function"), nullptr);
}

TEST(SharedLibrary, SaysWhereItLookedAndWhyEachFailed) {
  const TemporaryFolder folder;
  write_file_atomically(folder / "text.so", std::string(1000, 'x'));
  const std::vector<std::string> candidates = {"libabsent.so.1", folder / "text.so"};
  EXPECT_THAT(
      error_message(ErrorKind::kUnavailable, [&] { SharedLibrary::open_first(candidates, "Thing", "Install it."); }),
      AllOf(HasSubstr("cannot open Thing"), HasSubstr("libabsent.so.1 (on the loader's path): not found"),
            HasSubstr("text.so: invalid ELF header"), testing::EndsWith("Install it.")));
}

TEST(Environment, EmptyIsUnsetAndAnUnclearFlagIsRefused) {
  constexpr const char* kName = "KERNELGEN_TEST_FLAG";
  const ScopedVariable variable(kName, "");
  EXPECT_EQ(environment_value(kName), std::nullopt);
  EXPECT_FALSE(environment_flag(kName));
  variable.assign("True");
  EXPECT_TRUE(environment_flag(kName));
  variable.assign("0");
  EXPECT_FALSE(environment_flag(kName));
  variable.assign("maybe");
  EXPECT_THAT(error_message(ErrorKind::kBadInput, [&] { environment_flag(kName); }),
              HasSubstr("KERNELGEN_TEST_FLAG is \"maybe\""));
}

TEST(Target, ParsesEverySpellingAndListsTheTargetsOtherwise) {
  for (const char* spelling : {"sm_90a", "SM90A", "90a", "9.0a"}) EXPECT_EQ(parse_target(spelling).name, "sm_90a");
  EXPECT_THAT(error_message(ErrorKind::kBadInput, [] { parse_target("sm_75"); }), HasSubstr("sm_80, sm_86"));
}

TEST(Target, TegraSharesNoCubinWithOtherGpus) {
  for (const Target& target : all_targets()) {
    EXPECT_EQ(target.runs_on(87), target.name == "sm_87");
    EXPECT_EQ(target.runs_on(110), target.name == "sm_110");
    EXPECT_FALSE(target.runs_on(101));
  }
  EXPECT_FALSE(parse_target("sm_87").runs_on(89));
  EXPECT_TRUE(parse_target("sm_100").runs_on(103) && parse_target("sm_120").runs_on(121));
}

TEST(Target, ADeviceGetsTheBestTargetThatItRuns) {
  for (const int own : {80, 86, 87, 89, 100, 103, 110, 120, 121}) EXPECT_EQ(target_for_device(own).capability, own);
  EXPECT_EQ(target_for_device(88).name, "sm_86");
  EXPECT_EQ(target_for_device(90).name, "sm_90a");
  EXPECT_THAT(error_message(ErrorKind::kUnavailable, [] { target_for_device(75); }), HasSubstr("7.5"));
}

}  // namespace
}  // namespace kernelgen
