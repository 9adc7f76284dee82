// sass_tracer reads a call from tools/estimator/tracing.py as JSON, runs and times its launches' machine code, and
// prints their figures as JSON. docs/estimates.md explains the method.

#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>
#include <sstream>

#include "support/error.h"
#include "tools/tracer/launch.h"

namespace kernelgen::tracer {
namespace {

using Json = nlohmann::json;

std::string contents_of(const Json& path) {
  const std::ifstream file(path.get<std::string>(), std::ios::binary);
  if (!file) refuse("cannot read {}", path.get<std::string>());
  std::ostringstream bytes;
  bytes << file.rdbuf();
  return std::move(bytes).str();
}

Launch launch_of(const Json& json) {
  std::vector<Listed> listing;
  for (const Json& row : json.at("code")) {
    listing.push_back({row.at(0), row.at(1), row.at(2), row.at(3), row.at(4), row.at(5), row.at(6), row.at(7),
                       row.at(8), row.at(9), row.at(10), row.at(11)});
  }
  std::vector<std::string> banks;
  for (const Json& file : json.at("banks")) banks.push_back(contents_of(file));
  Launch launch{Code(listing, std::move(banks)), json.at("grid"), json.at("warps"), json.at("resident_blocks"),
                json.at("l1_bytes")};
  for (const Json& map : json.at("maps")) {
    launch.maps.push_back({map.at("offset"), map.at("address"), map.at("byte_strides"), map.at("box_bytes")});
  }
  return launch;
}

Json json_of(const Role& role) {
  Json instructions = Json::array();
  for (std::size_t index = 0; index < role.counts.size(); ++index) {
    if (role.counts[index] != 0) instructions.push_back({index, role.counts[index], role.cycles[index]});
  }
  return {{"first_warp", role.first_warp}, {"warps", role.warps}, {"instructions", instructions}};
}

Json json_of(const LaunchTiming& launch) {
  const Timing& block = launch.critical;
  Json roles = Json::array();
  for (const Role& role : block.roles) roles.push_back(json_of(role));
  return {{"cycles", launch.cycles},
          {"slowdown", launch.slowdown},
          {"traced_blocks", launch.traced_blocks},
          {"busy_blocks", launch.work.busy_blocks},
          {"flops", launch.work.flops},
          {"read_bytes", launch.work.read_bytes},
          {"written_bytes", launch.work.written_bytes},
          {"dram_read_bytes", launch.dram_read_bytes},
          {"dram_write_bytes", launch.dram_write_bytes},
          {"block_cycles", block.cycles},
          {"memory_idle", block.memory_idle},
          {"issue", block.issue},
          {"pipes", block.pipes},
          {"shared", block.shared},
          {"l2_port", block.l2_port},
          {"roles", roles}};
}

Json run(const Json& call) {
  const Json& rates = call.at("card");
  const Card card{rates.at("sms"),
                  rates.at("l2_rate"),
                  rates.at("whole_l2_rate"),
                  rates.at("whole_dram_rate"),
                  rates.at("shared_latency"),
                  rates.at("l2_latency"),
                  rates.at("dram_latency"),
                  rates.at("barrier_latency"),
                  rates.at("stall_factor"),
                  rates.at("flop_throttle")};
  std::vector<Tensor> tensors;
  for (const Json& each : call.at("tensors")) {
    tensors.push_back(
        {each.at("name"), contents_of(each.at("contents")), each.at("dram_bytes"), each.at("keeps_stores")});
  }
  GlobalMemory memory(std::move(tensors));
  Json results = Json::array();
  for (const Json& each : call.at("launches")) {
    try {
      results.push_back(json_of(time_launch(launch_of(each), memory, card, call.at("budget"))));
    } catch (const Error& error) {
      refuse("cannot trace {}: {}", each.at("name").get<std::string>(), error.what());
    }
  }
  return results;
}

}  // namespace
}  // namespace kernelgen::tracer

int main() {
  try {
    std::ios::sync_with_stdio(false);
    std::cout << kernelgen::tracer::run(nlohmann::json::parse(std::cin));
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 2;
  }
}
