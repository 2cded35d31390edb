// Times a stream's work for a profile, without holding up the stream or the program: a thread for
// each lane waits for the event before the work and the one after it.
#pragma once

#include "backend/profile.h"

// Records the work that its stream has been given since `mark`. One lane serves one stream. Only
// the program's thread calls this. A failure costs only the record.
void zl_watch(zl_profile *profile, zl_profile_lane lane, zl_profile_mark mark, const char *name,
              int64_t bytes);
