#pragma once

#include <cstddef>
#include <mutex>
#include <string>

namespace kernelgen::cli {

// Standard error: lines of text, and on a terminal a progress bar below them. Thread-safe.
class Messages {
 public:
  static bool can_draw();

  void tell(const std::string& message);
  void show_progress(std::size_t done, std::size_t total);
  void hide_progress();

 private:
  void redraw(const std::string& lines, std::string bar);

  std::mutex mutex_;
  std::string bar_;
};

}  // namespace kernelgen::cli
