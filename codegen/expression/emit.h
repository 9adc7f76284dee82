#pragma once

#include <string>
#include <string_view>

#include "specs/expression/expression.h"

namespace kernelgen::expression {

// A static member function over the places of templates/expression/places.cuh. It is written from the nodes alone, so
// no text of a spec reaches it.
std::string emit_function(std::string_view name, const Expression& simplified);

// Whether a copy for each of a thread's scores would make a kernel too long to compile quickly and to stay in cache.
bool is_long(const Expression& simplified);

}  // namespace kernelgen::expression
