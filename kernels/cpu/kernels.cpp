// Compiled once for each instruction set, with UOTA_ISA naming it and UOTA_LANES giving its width.
#include "cpu/strips.h"
#include "cpu/whole.h"

#define UOTA_QUOTE(name) #name
#define UOTA_NAME(name) UOTA_QUOTE(name)

namespace uota::cpu {

extern const Kernels UOTA_ISA;
const Kernels UOTA_ISA{UOTA_NAME(UOTA_ISA), forward,    backward,    prepare, classify_strip,
                       open_set_strip,      rest_strip, weigh_strip, finish};

}  // namespace uota::cpu
