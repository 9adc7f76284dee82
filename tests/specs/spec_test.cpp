#include "specs/spec.h"

#include <cstdlib>
#include <fstream>
#include <random>
#include <set>

#include "support/files.h"
#include "tests/support/helpers.h"

namespace kernelgen {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::StartsWith;

constexpr std::string_view kPlain = R"({"op": "attention", "num_heads": 8, "head_dim": 64})";

// The plain spec with more fields.
std::string plain_with(std::string_view fields) {
  return formatted("{}, {}}}", kPlain.substr(0, kPlain.size() - 1), fields);
}

std::string canonical(std::string_view text) { return parse_spec(text).canonical; }

std::string refusal(std::string_view text) {
  return error_message(ErrorKind::kBadInput, [&] { parse_spec(text, "my.json"); });
}

std::string as_utf16(std::u16string_view text, bool big_endian) {
  std::string bytes;
  for (const char16_t unit : text) {
    bytes += static_cast<char>(big_endian ? unit >> 8 : unit);
    bytes += static_cast<char>(big_endian ? unit : unit >> 8);
  }
  return bytes;
}

std::vector<std::string> lines_of(std::string_view name) {
  std::ifstream file(std::filesystem::path(KERNELGEN_SOURCE_DIR) / "tests/specs" / name);
  std::vector<std::string> lines;
  for (std::string line; std::getline(file, line);) lines.push_back(line);
  EXPECT_FALSE(lines.empty()) << name;
  return lines;
}

TEST(Spec, FillsInTheDefaults) {
  EXPECT_EQ(canonical(kPlain),
            R"({"alibi": false, "batch_invariant": false, "causal": true, "dtype": "bf16", "format": 1, )"
            R"("head_dim": 64, "kv_dtype": "bf16", "num_heads": 8, "num_kv_heads": 8, "op": "attention", )"
            R"("page_table": "dense", "scale": 0.125, "sinks": false, "tree_mask": false, "v_head_dim": 64})");
}

TEST(Spec, ReadsEveryField) {
  const Spec spec = parse_spec(plain_with(R"("name": "mine", "dtype": "fp16", "num_kv_heads": 2, "v_head_dim": 32,
                                             "scale": -0.5, "causal": false, "page_size": 3)"));
  EXPECT_EQ(spec.name, "mine");
  const auto& op = std::get<AttentionSpec>(spec.op);
  EXPECT_THAT(static_cast<const CacheFormat&>(op),
              testing::FieldsAre(DType::kFp16, testing::Field(&KvFormat::name, "fp16"), 2, 64, 32, 3));
  EXPECT_THAT(std::tie(op.num_heads, op.scale, op.causal), testing::FieldsAre(8, -0.5F, false));
}

TEST(Spec, ReadsTheVariants) {
  const Spec spec = parse_spec(plain_with(R"("page_size": 4, "page_table": "csr", "softcap": 30, "alibi": true,
      "batch_invariant": true, "inputs": {"z": "float32", "a": "int32"}, "mask": "(head)\n<a[ 0 ]", "score": "z[seq]")"));
  const auto& op = std::get<AttentionSpec>(spec.op);
  EXPECT_THAT(std::tie(op.csr_table, op.softcap, op.alibi, op.sinks, op.tree_mask, op.batch_invariant),
              testing::FieldsAre(true, 30.0F, true, false, false, true));
  EXPECT_TRUE(op.mask.value().reads(expression::Variable::kHead));
  EXPECT_EQ(op.inputs()[op.score.value().nodes.back().immediate].name, "z");
  EXPECT_THAT(spec.canonical,
              AllOf(HasSubstr(R"("inputs": {"a": "int32", "z": "fp32"})"), HasSubstr(R"("mask": "head < a[0]")")));
  EXPECT_EQ(canonical(spec.canonical), spec.canonical);
}

TEST(Spec, InputNamesOutliveTheSpecThatWasCopied) {
  std::optional<Spec> original = parse_spec(plain_with(R"("inputs": {"a": "int32"})"));
  const Spec copy = *original;
  original.reset();
  const TensorSignature& input = copy.signature.at(find_tensor(copy.signature, "a"));
  EXPECT_STREQ(input.name.data(), "a");
  EXPECT_EQ(input.extents_text(), "[len(a)]");
}

TEST(Spec, NoInputTakesTheNameOfATensor) {
  for (const char* fields : {R"("alibi": true)", R"("page_size": 1, "kv_dtype": "fp8", "sinks": true)",
                             R"("page_size": 1, "page_table": "csr", "tree_mask": true)"}) {
    for (const TensorSignature& tensor : parse_spec(plain_with(fields)).signature) {
      EXPECT_EQ(
          refusal(plain_with(formatted(R"("inputs": {{"{}": "fp32"}})", tensor.name))),
          formatted(R"(my.json: "inputs" has the name "{}", which is taken by a tensor of attention)", tensor.name));
    }
  }
}

TEST(Spec, NamesWhatIsWrongWithAVariant) {
  const std::pair<const char*, const char*> cases[] = {
      {R"("page_table": "csr")", R"("page_table" is "csr", which needs a paged cache, but "page_size" is missing)"},
      {R"("batch_invariant": true, "mask": "q_len > 1")", R"("batch_invariant" is true, but "mask" reads q_len)"},
      {R"("batch_invariant": true, "score": "kv_len")", R"("batch_invariant" is true, but "score" reads kv_len)"},
      {R"("softcap": 3e38, "scale": 1e-6)", R"("scale" is 1e-06 and "softcap" is 3e+38, but their ratio must be)"},
      {R"("softcap": 1e-30, "scale": 1e30)", R"("scale" is 1e+30 and "softcap" is 1e-30, but their ratio must be)"},
      {R"("mask": true)", R"("mask" is true, but must be an expression in a string)"},
      {R"("score": "1 +")", "\"score\", character 4: expected a value, but the expression ends\n  1 +\n     ^"},
      {R"("inputs": ["a"])", R"("inputs" is ["a"], but must be an object such as {"name": "int32"})"},
      {R"("inputs": {"a": "int64"})", R"("inputs.a" is "int64", but must be one of "int32", "fp32")"},
      {R"("inputs": {"a-b": "fp32"})", R"("inputs" has the name "a-b", but a name is ASCII letters, digits and _)"},
      {R"("inputs": {"min": "fp32"})", R"("inputs" has the name "min", which is taken by a variable or function)"},
  };
  for (const auto& [fields, message] : cases) {
    EXPECT_THAT(refusal(plain_with(fields)), StartsWith(formatted("my.json: {}", message)));
  }
}

TEST(Spec, EqualSpecsAreOne) {
  EXPECT_EQ(canonical(R"({"head_dim": 6.4e1, "num_heads": 8.0, "op": "attention"})"), canonical(kPlain));
  for (const char* fields : {
           R"("dtype": "bf16", "num_kv_heads": 8, "v_head_dim": 64, "scale": 0.125, "causal": true, "format": 1.0)",
           R"("dtype": null, "num_kv_heads": null, "scale": null, "causal": null, "page_size": null, "name": null)",
           R"("page_table": "dense", "kv_dtype": "bf16", "sliding_window": null, "alibi": false, "inputs": {})",
           R"("name": "mine", "description": "anything", "$schema": "spec.schema.json")",
           R"("dtype": "torch.bfloat16", "kv_dtype": "BF16")",
           R"("scale": 0.12500000001)",
       }) {
    EXPECT_EQ(canonical(plain_with(fields)), canonical(kPlain)) << fields;
  }
  EXPECT_EQ(canonical(plain_with(R"("scale": 1)")), canonical(plain_with(R"("scale": 1.0)")));
  EXPECT_EQ(canonical(plain_with(R"("scale": 0)")), canonical(plain_with(R"("scale": -0.0)")));
}

TEST(Spec, EachFieldChangesTheCanonicalForm) {
  std::set<std::string> seen = {canonical(kPlain)};
  for (const std::string& text : {
           std::string(R"({"op": "attention", "num_heads": 16, "num_kv_heads": 8, "head_dim": 64})"),
           std::string(R"({"op": "attention", "num_heads": 8, "head_dim": 32, "v_head_dim": 64, "scale": 0.125})"),
           plain_with(R"("dtype": "fp16")"),
           plain_with(R"("num_kv_heads": 4)"),
           plain_with(R"("v_head_dim": 32)"),
           plain_with(R"("scale": 0.12500002)"),
           plain_with(R"("scale": -0.125)"),
           plain_with(R"("causal": false)"),
           plain_with(R"("page_size": 1)"),
           plain_with(R"("page_size": 16)"),
           plain_with(R"("page_size": 16, "page_table": "csr")"),
           plain_with(R"("softcap": 30)"),
           plain_with(R"("softcap": 50)"),
           plain_with(R"("alibi": true)"),
           plain_with(R"("sinks": true)"),
           plain_with(R"("tree_mask": true)"),
           plain_with(R"("batch_invariant": true)"),
           plain_with(R"("mask": "head < 1")"),
           plain_with(R"("mask": "head < 2")"),
           plain_with(R"("score": "head")"),
           plain_with(R"("inputs": {"a": "int32"})"),
           plain_with(R"("inputs": {"a": "fp32"})"),
           plain_with(R"("inputs": {"b": "fp32"})"),
       }) {
    EXPECT_TRUE(seen.insert(canonical(text)).second) << text;
  }
}

TEST(Spec, SuggestsTheFieldThatWasMeant) {
  EXPECT_EQ(refusal(R"({"op": "attention", "num_head": 8, "head_dim": 64})"),
            R"(my.json: unknown field "num_head"; did you mean "num_heads"?)");
  EXPECT_THAT(refusal(plain_with(R"("pageSize": 16)")), HasSubstr(R"(did you mean "page_size"?)"));
  EXPECT_THAT(refusal(plain_with(R"("num_key_value_heads": 2)")), HasSubstr(R"(did you mean "num_kv_heads"?)"));
  EXPECT_EQ(refusal(R"({"Op": "attention", "num_heads": 8})"), R"(my.json: unknown field "Op"; did you mean "op"?)");
  EXPECT_THAT(refusal(plain_with(R"("zzzzzzzzzzzz": 1)")), HasSubstr("the fields are num_heads, num_kv_heads"));
}

TEST(Spec, NamesTheActualAndTheExpectedValue) {
  const std::pair<const char*, const char*> cases[] = {
      {R"("num_kv_heads": "2")", R"("num_kv_heads" is "2", but must be an integer from 1 to 32768)"},
      {R"("num_kv_heads": 2.5)", R"("num_kv_heads" is 2.5, but must be an integer from 1 to 32768)"},
      {R"("num_kv_heads": 3)", R"("num_heads" is 8, but must be a multiple of "num_kv_heads", which is 3)"},
      {R"("v_head_dim": 100)", R"("v_head_dim" is 100, but must be a multiple of 8 from 8 to 512)"},
      {R"("page_size": 4294967312)", R"("page_size" is 4294967312, but must be an integer from 1 to 1073741824)"},
      {R"("scale": 1e39)", R"("scale" is 1e+39, but must be a number that is finite in fp32)"},
      {R"("causal": 1)", R"("causal" is 1, but must be true or false)"},
      {R"("dtype": "fp32")", R"("dtype" is "fp32", but must be one of "bf16", "fp16")"},
      {R"("kv_dtype": "fp16")", R"("kv_dtype" is "fp16", but must be one of "bf16", "fp8_e4m3")"},
      {R"("format": 2)", R"("format" is 2, but must be 1)"},
      {R"("name": 7)", R"("name" is 7, but must be a string)"},
      {R"("softcap": 0)", R"("softcap" is 0, but must be a positive number that is normal in fp32, or null for none)"},
  };
  for (const auto& [fields, message] : cases) EXPECT_EQ(refusal(plain_with(fields)), formatted("my.json: {}", message));
}

TEST(Spec, ReadsTheFieldsOfMlaAndDsa) {
  const std::pair<const char*, const char*> cases[] = {
      {R"({"op": "mla", "num_heads": 5, "scale": 0.5, "page_size": 3})",
       R"({"dtype": "bf16", "format": 1, "kv_dtype": "bf16", "kv_lora_rank": 512, "num_heads": 5, "op": "mla", )"
       R"("page_size": 3, "rope_dim": 64, "scale": 0.5})"},
      {R"({"op": "dsa_index", "num_heads": 5, "topk": 7, "page_size": 3})",
       R"({"dtype": "bf16", "format": 1, "hadamard": true, "num_heads": 5, "op": "dsa_index", "page_size": 3, )"
       R"("topk": 7, "workspace_mib": 256})"},
      {R"({"op": "dsa_slots", "page_size": 3})",
       R"({"dtype": "bf16", "format": 1, "op": "dsa_slots", "page_size": 3, "page_stride": 3})"},
  };
  for (const auto& [text, form] : cases) EXPECT_EQ(canonical(text), form);
}

TEST(Spec, NamesWhatIsWrongWithMlaOrDsa) {
  const std::pair<const char*, const char*> cases[] = {
      {R"("op": "mla", "num_heads": 8)", R"("scale" is missing; it has no default, since it comes from the model's)"},
      {R"("op": "mla_append", "kv_dtype": "fp8")", R"("kv_dtype" is "fp8", but must be one of "bf16", "fp8_block")"},
      {R"("op": "mla_append", "kv_dtype": "fp8_block", "kv_lora_rank": 64)",
       R"("kv_lora_rank" is 64, but "fp8_block" needs a multiple of 128)"},
      {R"("op": "mla_append", "qk_rope_head_dim": 64)", R"(did you mean "rope_dim"?)"},
      {R"("op": "dsa_index", "index_topk": 64)", R"(did you mean "topk"?)"},
      {R"("op": "dsa_slots", "page_stride": 61)",
       R"("page_stride" is 61, but must be at least "page_size", which is 64)"},
  };
  for (const auto& [fields, message] : cases) {
    EXPECT_THAT(refusal(formatted(R"({{{}, "page_size": 64}})", fields)), HasSubstr(message));
  }
}

TEST(Spec, NamesWhatIsWrongWithRope) {
  const std::pair<const char*, const char*> cases[] = {
      {R"("rope": "half")", R"("num_heads" is missing, but "rope" needs it)"},
      {R"("rope": "half", "num_heads": 2, "rope_dim": 66)", R"("rope_dim" is 66, but must be at most "head_dim")"},
      {R"("rope_dim": 32)", R"("rope_dim" has no effect without "rope")"},
      {R"("num_heads": 2)", R"("num_heads" has no effect without "rope")"},
  };
  for (const auto& [fields, message] : cases) {
    EXPECT_THAT(
        refusal(formatted(R"({{"op": "kv_append", "num_kv_heads": 1, "head_dim": 64, "page_size": 4, {}}})", fields)),
        HasSubstr(message));
  }
}

TEST(Spec, NamesWhatIsMissing) {
  EXPECT_THAT(refusal("{}"), AllOf(HasSubstr(R"(the required field "op" is missing)"), HasSubstr("attention")));
  EXPECT_THAT(refusal(R"({"op": "attention", "num_heads": 8})"), HasSubstr(R"(field "head_dim" is missing)"));
  EXPECT_EQ(refusal("[1]"), "my.json: a spec must be a JSON object, but this is [1]");
}

TEST(Spec, AFileThatCannotBeReadIsBadInput) {
  const TemporaryFolder folder;
  for (const std::filesystem::path& path : {folder / "absent.json", folder.path()}) {
    EXPECT_THAT(error_message(ErrorKind::kBadInput, [&] { read_spec(path); }), HasSubstr(path.string()));
  }
}

TEST(Spec, EveryModelLoads) {
  int count = 0;
  for (const auto& file : std::filesystem::directory_iterator(KERNELGEN_SOURCE_DIR "/specs/models")) {
    const Spec spec = read_spec(file.path());
    EXPECT_NE(spec.name, "") << file;
    EXPECT_EQ(canonical(spec.canonical), spec.canonical) << file;
    ++count;
  }
  EXPECT_GT(count, 0);
}

TEST(Spec, TheSchemaFileIsUpToDate) {
  const std::filesystem::path file = KERNELGEN_SOURCE_DIR "/specs/spec.schema.json";
  if (std::getenv("KERNELGEN_WRITE_SCHEMA") != nullptr) write_file_atomically(file, spec_schema());
  EXPECT_EQ(read_file(file), spec_schema()) << "regenerate it with: cmake --build build --target spec_schema";
}

// schema_test.py holds the JSON Schema to the same two lists.
TEST(Spec, TakesTheGoodSpecsAndRefusesTheBad) {
  for (const std::string& line : lines_of("good_specs.jsonl")) EXPECT_NO_THROW(parse_spec(line)) << line;
  for (const std::string& line : lines_of("bad_specs.jsonl"))
    EXPECT_THAT(refusal(line), StartsWith("my.json: ")) << line;
}

TEST(SpecText, BrokenJsonGivesFileLineAndColumn) {
  const std::pair<std::string, const char*> cases[] = {
      {"", "my.json:1:1: "},
      {"{\n  \"op\" = 1}", "my.json:2:8: "},
      {"{\r\n  \"op\" = 1}", "my.json:2:8: "},
      {"\xEF\xBB\xBF{'op': 1}", "my.json:1:2: "},
      {"/* two\nlines */ {\"op\": ?}", "my.json:2:17: "},
      {"{\"\xC3\xA9\xC3\xA9\": ?}", "my.json:1:8: "},
      {"/* \xC3\xA9\xC3\xA9 */ ?", "my.json:1:10: "},
      {"{\"op\": 1", "my.json:1:9: "},
      {"{,}", "my.json:1:2: "},
      {"{\"op\": 1,,}", "my.json:1:10: "},
      {"{} ]", "my.json:1:4: "},
      {"{\n\"scale\": 1e999}", "my.json:2:"},
      {"{} /* open", "my.json:1:11: syntax error while parsing value - invalid comment; missing closing"},
      {std::string("{} \0 junk", 9), "my.json:1:4: a zero byte"},
  };
  for (const auto& [text, start] : cases) EXPECT_THAT(refusal(text), StartsWith(start)) << text;
}

TEST(SpecText, TakesWhatEditorsSave) {
  for (const std::string& text : {
           "\xEF\xBB\xBF" + std::string(kPlain),
           std::string("{\r\n\t\"op\": \"attention\",\r\n\t\"num_heads\": 8,\r\n\t\"head_dim\": 64\r\n}\r\n"),
           "// a \"quote\r\n" + plain_with("/* \"causal\": false, */ \"scale\" /* : */ : null // }\n") + "// end",
           plain_with(R"("causal": true, /* last */ )"),
       }) {
    EXPECT_EQ(canonical(text), canonical(kPlain)) << text;
  }
}

TEST(SpecText, LeavesStringsAlone) {
  EXPECT_EQ(parse_spec(plain_with(R"("name": "a//b /* \" ,} \\")")).name, R"(a//b /* " ,} \)");
}

TEST(SpecText, TakesUtf16OnlyWithAByteOrderMark) {
  const std::u16string text =
      u"{\"op\": \"attention\", \"num_heads\": 8, \"head_dim\": 64, \"name\": \"\u00E9\U0001F600\"}";
  for (const bool big_endian : {false, true}) {
    const std::string marked = as_utf16(u"\uFEFF" + text, big_endian);
    EXPECT_EQ(parse_spec(marked).name, "\xC3\xA9\xF0\x9F\x98\x80");
    EXPECT_EQ(parse_spec(marked).canonical, canonical(kPlain));
    EXPECT_EQ(refusal(marked + " "), "my.json: is not valid UTF-16 text");
    EXPECT_THAT(refusal(as_utf16(text, big_endian)), HasSubstr("nor in UTF-16 with a byte-order mark"));
  }
}

TEST(SpecText, RefusesADuplicateKey) {
  EXPECT_EQ(refusal("{\"op\": 1,\n \"op\": 1}"), R"(my.json:2:2: duplicate key "op")");
  EXPECT_THAT(refusal(plain_with(R"("\u006fp": "attention")")), HasSubstr("duplicate key"));
  EXPECT_THAT(refusal(plain_with(R"("name": {"op": 1})")), HasSubstr("must be a string"));
  EXPECT_THAT(refusal(plain_with(R"("name": [{"a": 1}, {"a": {"a": 1}}])")), HasSubstr("must be a string"));
  EXPECT_THAT(refusal(plain_with(R"("name": [{"a": {"b": [1]}, "a": 2}])")), HasSubstr(R"(duplicate key "a")"));
}

TEST(SpecText, RefusesAbsurdDepthAndSize) {
  EXPECT_EQ(refusal(std::string(1 << 20, '[')), "my.json:1:65: nested more than 64 levels deep");
  EXPECT_THAT(refusal(std::string(17 << 20, ' ')), HasSubstr("the limit is 16 MiB"));
}

TEST(SpecText, KeepsMessagesShort) {
  const std::string endless(100'000, 'x');
  for (const std::string& text : {plain_with('"' + endless + "\": 1"), plain_with("\"dtype\": \"" + endless + '"'),
                                  "{\"" + endless, formatted(R"({{"{0}": 1, "{0}": 2}})", endless)}) {
    EXPECT_LT(refusal(text).size(), 500);
  }
}

std::string mutated(std::string text, std::mt19937& random) {
  constexpr std::string_view kSyntax = "{}[]\",:/*\\\n -.e0189";
  for (auto edits = 1 + random() % 3; edits > 0 && !text.empty(); --edits) {
    const std::size_t at = random() % text.size();
    const auto kind = random() % 5;
    if (kind == 0) text[at] = static_cast<char>(random());
    if (kind == 1) text.insert(at, 1, kSyntax[random() % kSyntax.size()]);
    if (kind == 2) text.erase(at, 1 + random() % 4);
    if (kind == 3) text.insert(at, text.substr(random() % text.size(), 20));
    if (kind == 4) text.resize(at);
  }
  return text;
}

TEST(SpecText, AMutatedSpecLoadsOrIsRefused) {
  const std::string seeds[] = {plain_with(R"("scale": 1.5e-1, /* c */ "name": "a\"b", "inputs": {}, )") + " // end",
                               as_utf16(u"\uFEFF{\"op\": \"attention\", \"name\": \"\U0001F600\"}", false)};
  std::mt19937 random(1);
  int loaded = 0;
  for (int round = 0; round < 6000; ++round) {
    const std::string text = mutated(seeds[round % 4 == 0 ? 1 : 0], random);
    std::string form;
    try {
      form = parse_spec(text, "my.json").canonical;
    } catch (const Error& error) {
      ASSERT_EQ(error.kind(), ErrorKind::kBadInput) << text;
      ASSERT_THAT(error.what(), StartsWith("my.json:")) << text;
      continue;
    }
    ASSERT_EQ(canonical(form), form) << text;
    ++loaded;
  }
  EXPECT_GT(loaded, 50);
}

}  // namespace
}  // namespace kernelgen
