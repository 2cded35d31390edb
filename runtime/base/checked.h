// Whether this build checks the states of buffers and chunks after every move, which is slow.
#pragma once

#ifdef __SANITIZE_ADDRESS__
enum { ZL_CHECKED = 1 };
#else
enum { ZL_CHECKED = 0 };
#endif
