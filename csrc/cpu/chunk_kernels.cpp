#include "chunk_kernels.h"

#include "apply.h"
#include "fingerprint.h"
#include "follow.h"
#include "measure.h"
#include "statistics.h"
#include "update.h"

#define GRADNORM_QUOTE(name) #name
#define GRADNORM_NAME(name) GRADNORM_QUOTE(name)

namespace gradnorm::cpu {

const ChunkKernels GRADNORM_ISA = {
    GRADNORM_NAME(GRADNORM_ISA), chunk_norm,   chunk_statistics, chunk_apply,
    chunk_fingerprint,           chunk_follow, chunk_update};

}  // namespace gradnorm::cpu
