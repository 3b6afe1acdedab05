// Compiled once per instruction set; the build names each copy's table through NATIVE_KERNELS.
#include "../kernels.h"

#include "backward.h"
#include "updates.h"

namespace nets {

const Kernels NATIVE_KERNELS = {forward, backward, sum_of_squares, is_all_marks, adam, sgd};

}  // namespace nets
