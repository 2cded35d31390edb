// The way of multiplying that this table is compiled for. Each defines:
//   packing                        scratch, which a task declares once
//   begin_products, end_products   which a task calls around its products
//   block_depth, block_width       how much of b it packs at once
//   pack_block(to, b, depth, columns)  into a matrix that `is_packed`
//   multiply(product, packing *)   on this thread
#pragma once

#ifdef ZL_PAIRS
#include "cpu/kernels/pair_product.h"
#else
#include "cpu/kernels/float_product.h"
#endif
