// `copy_`. Plain transfers stay with torch, and only its kernels that convert or gather are
// replaced.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/copy_native.h>
#include <ATen/ops/empty.h>

#include "operators.h"

namespace gpusim {
namespace {

bool is_plain_transfer(const at::Tensor& to, const at::Tensor& from) {
  const bool same_values = to.dtype() == from.dtype() && to.sizes() == from.sizes() &&
                           to.is_conj() == from.is_conj() && to.is_neg() == from.is_neg();
  const bool same_layout = (to.is_contiguous() && from.is_contiguous()) ||
                           (to.strides() == from.strides() && to.is_non_overlapping_and_dense());
  return same_values && same_layout;
}

}  // namespace

at::Tensor& copy(at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  if (dry_run || !from.defined() || from.is_meta() || to.is_meta() || !to.numel() ||
      from._is_zerotensor()) {
    return at::native::copy_(to, from, non_blocking);
  }
  if (to.device() == from.device()) {
    if (to.is_same(from)) return to;
    auto work = [target = on_host(to), source = on_host(from)]() mutable {
      const at::AutoDispatchBelowADInplaceOrView below_autograd;
      at::native::copy_(target, source, false);
    };
    work();
    record_operator(to.device(), "aten::copy_", {{from, false}, {to, true}}, work);
    return to;
  }
  if (is_plain_transfer(to, from)) return at::native::copy_(to, from, non_blocking);

  // The values are converted where they are, cross as one block, and are then spread out.
  at::Tensor outgoing = at::empty(to.sizes(), to.options().device(from.device()));
  from.is_cuda() ? copy(outgoing, from, false) : at::native::copy_(outgoing, from, false);
  if (is_plain_transfer(to, outgoing)) return at::native::copy_(to, outgoing, non_blocking);
  at::Tensor arrived = at::empty(to.sizes(), to.options());
  at::native::copy_(arrived, outgoing, non_blocking && to.is_cuda());
  return to.is_cuda() ? copy(to, arrived, false) : at::native::copy_(to, arrived, false);
}

}  // namespace gpusim
