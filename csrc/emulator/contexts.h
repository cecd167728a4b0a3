#pragma once

#include "cuda_abi.h"

bool is_primary_context(Context context);
