#pragma once

#include <functional>

#include "tools/cli/commands.h"

namespace kernelgen::cli {

// What the command line asks for.
struct Invocation {
  CommonOptions common;
  bool json = false;
  std::function<Report(const CommonOptions&)> command;
};

// Refuses wrong usage. For --help and --version, the command's report is the text to print.
Invocation parse_command_line(int argc, const char* const* argv);

}  // namespace kernelgen::cli
