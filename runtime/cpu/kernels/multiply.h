// The way of multiplying that this table is compiled for. Each defines:
//   packing                        scratch, which a task declares once
//   begin_products, end_products   which a task calls around its products
//   multiply(product, packing *)   on this thread
#pragma once

#ifdef ZL_PAIRS
#include "cpu/kernels/pair_product.h"
#else
#include "cpu/kernels/float_product.h"
#endif
