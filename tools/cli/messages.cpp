#include "tools/cli/messages.h"

#include <unistd.h>

#include <cstdio>

#include "support/environment.h"
#include "support/format.h"

namespace kernelgen::cli {

bool Messages::can_draw() { return isatty(STDERR_FILENO) != 0 && environment_value("TERM") != "dumb"; }

void Messages::tell(const std::string& message) {
  const std::lock_guard lock(mutex_);
  redraw(formatted("kernelgen: {}\n", message), bar_);
}

void Messages::show_progress(std::size_t done, std::size_t total) {
  constexpr std::size_t kWidth = 40;
  const std::string filled(total == 0 ? kWidth : kWidth * done / total, '#');
  const std::lock_guard lock(mutex_);
  redraw("", formatted("[{:<{}}] {}/{} kernels", filled, kWidth, done, total));
}

void Messages::hide_progress() {
  const std::lock_guard lock(mutex_);
  redraw("", "");
}

void Messages::redraw(const std::string& lines, std::string bar) {
  constexpr const char* kEraseLine = "\r\x1b[K";
  std::fprintf(stderr, "%s%s%s", bar_.empty() ? "" : kEraseLine, lines.c_str(), bar.c_str());
  bar_ = std::move(bar);
}

}  // namespace kernelgen::cli
