// Checks that two accesses to the same device memory are ordered, unless both only read.
//
// They are if one stream made both, if the later one's stream has waited for an event after the
// earlier one, or if the host had waited for the earlier one. A race shows at the next sync.
#pragma once

#include "streams.h"

namespace gpusim {

// The stream's latest job, which `who` names, uses these bytes. Host memory is passed over.
void note_read(const Stream& stream, const void* start, size_t bytes, const std::string& who);
void note_write(const Stream& stream, const void* start, size_t bytes, const std::string& who);

// Whatever is submitted from now on comes after these jobs.
void forget_accesses(const Progress& done);

// The jobs of a capture are checked against each other, and then again in each replay.
void forget_captured_accesses();

// While this is set, jobs that were checked already are running again.
extern bool repeating_jobs;

}  // namespace gpusim
