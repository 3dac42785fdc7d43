// Which instruction sets this processor and its operating system can run.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace rowmill {

std::vector<const Kernels*> usable_kernels();  // best first
const Kernels& kernels_named(const std::string& name);

}  // namespace rowmill
