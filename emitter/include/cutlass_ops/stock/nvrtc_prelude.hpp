// What the SM90 headers need under NVRTC, on top of nvrtc_prelude.hpp.
#pragma once
#include "cute/tensor.hpp"
#include "cute/atom/copy_traits_sm90_tma.hpp"

// The im2col header calls the driver unless it believes the toolkit is older than 12.
// push_macro does not restore NVRTC's predefined macros, so the value is set again by hand.
#undef __CUDACC_VER_MAJOR__
#define __CUDACC_VER_MAJOR__ 11
#include "cute/atom/copy_traits_sm90_im2col.hpp"
#undef __CUDACC_VER_MAJOR__
#define __CUDACC_VER_MAJOR__ 13
