// What library.h is to the library's sources, for the tests.
#include <gmock/gmock.h>

#include "library.h"
