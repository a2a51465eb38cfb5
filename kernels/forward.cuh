// Tells whether weights changed under a forward, whichever stream's scan found and repaired them.
//
// A repair counts itself in `logged` before it writes, and in `written` afterwards. So if no more
// had begun by the end of the scan after a forward than had ended before the forward, none touched
// a weight in between. `job.scratch` is the address of the note that one kernel leaves the other.

#pragma once

#include "tables.cuh"

// The address is part of it, since the counters of a new seal start again.
DEVICE u64 changes(const Tables& tables, u64 repairs) {
    return mix(tables.base) + repairs + __ldcg(&tables.status().weights_lost_or_recovered);
}

// Follows the scan ahead of a forward.
KERNEL(before_forward, 1) {
    const Tables tables(job);
    if (tables.is_switched_off() || threadIdx.x != 0) return;
    const Status& status = tables.status();
    *at<volatile u64>(job.scratch) =
        changes(tables, __ldcg(&status.written) + __ldcg(&status.never_written));
}

// Follows the scan after a forward.
KERNEL(after_forward, 1) {
    const Tables tables(job);
    if (tables.is_switched_off() || threadIdx.x != 0) return;
    if (*at<volatile u64>(job.scratch) != changes(tables, __ldcg(&tables.status().logged))) {
        tables.tell(&Verdict::changed);
    }
}
